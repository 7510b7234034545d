"""The rewrites as a function. torch is imported at the first call."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from dpcheck.rewrites.results import FixResult
from dpcheck.subject import LossFunction, Options, Subject

if TYPE_CHECKING:
    import torch


def fix(
    model: torch.nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    freeze_batch_norm: bool = False,
) -> FixResult:
    """Rewrite, in place, the layers of `model` that the bundled engine cannot train, and check it again.

    BatchNorm becomes GroupNorm, or with `freeze_batch_norm` is frozen at its running statistics.
    InstanceNorm, `max_norm` embeddings and quantisation observers stop writing data into the model.
    Modules and parameters stay the same objects, and `optimizer` ends with the model's parameters.

    `batch` holds at least two samples, with the shapes that training will have. None of its values stay
    in the model. What has no rewrite is still an error in the result's `report`, so look at `report.ok`.

    Raises:
        CannotCheckError: the loss cannot be run on the batch.
        CannotFixError: a rewrite broke the model, or changed a function that it should have kept.
            After any exception, the model and the optimizer are as they were.
    """
    from dpcheck.rewrites.transaction import fix_subject
    from dpcheck.tracing.sources import Stack

    if not isinstance(freeze_batch_norm, bool):
        raise ValueError(f"freeze_batch_norm must be True or False, not {freeze_batch_norm!r}")
    caller = Stack.capture(sys._getframe()).user_place()
    subject = Subject(model=model, batch=batch, loss_fn=loss_fn, optimizer=optimizer, place=caller)
    return fix_subject(subject, Options(engine="dpcheck"), freeze_batch_norm=freeze_batch_norm)
