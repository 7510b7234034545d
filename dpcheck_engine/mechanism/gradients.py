"""The public function, and the accumulation over several physical batches behind it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dpcheck_engine._base import internals
from dpcheck_engine._base.errors import LoopFallbackWarning
from dpcheck_engine._core.batch import Batch
from dpcheck_engine._core.bounds import Bounds, parse_bounds
from dpcheck_engine._core.problem import LossFn, Problem
from dpcheck_engine._fast.norms import sum_dtype
from dpcheck_engine._fast.schedule import Schedule
from dpcheck_engine._fast.totals import Totals
from dpcheck_engine._penalty.template import Template


@dataclass(frozen=True, kw_only=True, eq=False)
class ClippedGradients:
    """The result of `clipped_gradients`.

    The guarantee covers `sums` and `penalty`. Every other field shows the data as it is.

    Attributes:
        sums: For every trainable parameter, by name, the sum of the samples' clipped gradients, in
            float32 or better.
        penalty: For each parameter that has one, the gradient of the loss's data-free terms, once
            and unclipped.
        norms: Each sample's gradient norm before clipping, without the penalty. NaN where the
            sample is not finite.
        losses: Each sample's loss as a batch of one, penalty included. For debugging only.
        non_finite: How many samples had a NaN or infinite loss or gradient, and so added nothing.
        path: "loop" where the vectorised path gave up, so that samples ran one at a time.
        reason: Why it gave up, with `file:line`. None on the vectorised path.
        source: That file and line, where there is one.
    """

    sums: dict[str, Tensor] = field(repr=False)
    penalty: dict[str, Tensor] = field(repr=False)
    norms: Tensor = field(repr=False)
    losses: Tensor = field(repr=False)
    non_finite: int
    path: Literal["vectorised", "loop"]
    reason: str | None
    source: tuple[str, int] | None


def clipped_gradients(
    model: nn.Module, batch: Any, loss_fn: LossFn, *, max_grad_norm: float | Mapping[str, float]
) -> ClippedGradients:
    """Clip each sample's gradient, and add them up.

    A sample's gradient is that of `loss_fn(model, batch)` on a batch that holds that sample alone,
    less the terms that read no data. Adding or removing one sample moves `sums + penalty` by at most
    the bound, for any loss that returns and that reads records only from its batch. Exceptions,
    warnings and timing are outside that guarantee. No noise is added, and `.grad` is left alone.

    Args:
        model: Any module. Writes to its state that read no data, such as a counter, happen once.
        batch: Tensors and lists with one entry for each sample along their first axis, in any
            nesting of tuples, lists, mappings and dataclasses.
        loss_fn: Returns one number for a model and a batch. It is called several times, on
            synthetic batches too.
        max_grad_norm: One bound on the whole gradient, or bounds by parameter or module name that
            cover each trainable parameter once.

    Raises:
        StateLeakError: The model writes data into its state.

    Warns:
        LoopFallbackWarning: Samples had to run one at a time.
    """
    bounds = parse_bounds(model, max_grad_norm)
    return accumulate(model, [batch], loss_fn, bounds=bounds, template=Template(batch))


def accumulate(
    model: nn.Module,
    batches: Iterable[Any],
    loss_fn: LossFn,
    *,
    bounds: Bounds,
    template: Template | None,
) -> ClippedGradients:
    """Run any number of physical batches as one, with the penalty and the data-free writes taken once.

    The guarantee needs a `template` that does not depend on which records were drawn. With None, the
    template's pass is skipped: data-free terms are clipped with each sample, and no write is kept.
    """
    problem = Problem(model, loss_fn)
    if bounds.group.keys() != problem.parameters.keys():
        changed = ", ".join(sorted(bounds.group.keys() ^ problem.parameters.keys()))
        raise ValueError(f"requires_grad changed after the bounds were parsed, for {changed}")
    totals = Totals(problem.parameters, bounds)
    schedule = Schedule(problem, template, totals)
    for batch in batches:
        schedule.run(Batch(batch))
    rehearsal = schedule.rehearsal()
    problem.draws.finish()

    if schedule.reason:
        warnings.warn(f"samples ran one at a time: {schedule.reason}", LoopFallbackWarning, stacklevel=3)
    if rehearsal.failure and rehearsal.missed:
        warnings.warn(
            f"loss_fn rejected every synthetic batch ({rehearsal.failure}), so terms that read no data "
            "were clipped with each sample, and writes to the model's state were not kept",
            stacklevel=3,
        )
    with torch.no_grad(), internals.no_autocast():
        for write in rehearsal.writes.values():
            write.apply()
    like = next(iter(problem.parameters.values()))
    dtype = sum_dtype(like.real.dtype)
    norms = torch.tensor(schedule.norms, dtype=torch.float64, device="cpu")
    return ClippedGradients(
        sums=totals.sums(),
        penalty={
            name: grad.detach().to(sum_dtype(grad.dtype), memory_format=torch.contiguous_format, copy=True)
            for name, grad in rehearsal.penalty.items()
        },
        norms=norms.to(dtype).to(like.device),
        losses=torch.tensor(schedule.losses, dtype=torch.float64, device="cpu").to(dtype).to(like.device),
        non_finite=int(norms.isnan().sum()),
        path="loop" if schedule.reason else "vectorised",
        reason=schedule.reason,
        source=schedule.source,
    )
