"""The checker as functions. torch is imported at the first call."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from dpcheck.errors import CheckError
from dpcheck.reporting.findings import Report
from dpcheck.subject import LossFunction, Options, Subject

if TYPE_CHECKING:
    import torch


def check(
    model: torch.nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    engine: str = "opacus",
    batch_first: bool | None = None,
    loss_reduction: str | None = None,
) -> Report:
    """Find every reason why `engine` would not get each sample's gradient of `loss_fn(model, batch)`.

    `batch` holds at least two samples. `batch_first` and `loss_reduction` are those that Opacus will be
    given: by default the ones that the model is already wrapped with, or else `True` and `"mean"`.
    Weights, buffers, gradients, modes, hooks and random state are left as they were.

    Raises:
        CannotCheckError: the loss cannot be run on the batch, so there is no verdict.
    """
    options = Options(engine=engine, batch_first=batch_first, loss_reduction=loss_reduction)
    return check_with(model, batch, loss_fn, optimizer, options)


def check_with(
    model: torch.nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer | None,
    options: Options,
) -> Report:
    """`check`, for callers in this package that need an option which it does not offer."""
    from dpcheck.checking import check_subject
    from dpcheck.tracing.sources import Stack

    caller = Stack.capture(sys._getframe()).user_place()
    subject = Subject(model=model, batch=batch, loss_fn=loss_fn, optimizer=optimizer, place=caller)
    return check_subject(subject, options)


def assert_ok(
    model: torch.nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    engine: str = "opacus",
    batch_first: bool | None = None,
    loss_reduction: str | None = None,
) -> Report:
    """Run `check`, and raise `CheckError` if it finds an error. Otherwise return the report."""
    __tracebackhide__ = True
    report = check(
        model,
        batch,
        loss_fn,
        optimizer=optimizer,
        engine=engine,
        batch_first=batch_first,
        loss_reduction=loss_reduction,
    )
    if not report.ok:
        raise CheckError(report)
    return report
