"""Tries the vectorised pass on a synthetic batch: whether it gives the loop's sum, and how much it keeps."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.utils.weak import WeakIdKeyDictionary

from dpcheck_engine._base.batch import Batch
from dpcheck_engine._base.sketch import sketch
from dpcheck_engine._base.source import at, code_of, source_of
from dpcheck_engine._core.bounds import Bounds
from dpcheck_engine._core.clipping import Totals
from dpcheck_engine._core.data_free import DataFree
from dpcheck_engine._core.logs import Logs
from dpcheck_engine._core.loop import Loop
from dpcheck_engine._core.problem import Problem
from dpcheck_engine._core.randomness import Randomness
from dpcheck_engine._fast.parts import Part
from dpcheck_engine._fast.schedule import Schedule, values_in
from dpcheck_engine._fast.totals import GroupTotals

# The paths agree to this share of the sum, which half precision needs. A wrong layout is off by far more.
_AGREEMENT = 0.05
# A deep network amplifies its kernels' rounding. Up to this share is excused, where a nudge shows as much.
_MOST_ROUNDING = 0.5
# Enough to change some roundings to TF32 or a half, and too little to matter where float32 is kept.
_NUDGE = 2.0**-16
# Two runs of a random loss can agree by chance, so one repeat does not show that a loss is steady.
_REPEATS = 8
# For each model: its trials, by loss and by what else chooses kernels.
_TRIALS = WeakIdKeyDictionary()


class _Trial(NamedTuple):
    paths_agree: bool = True
    kept_per_value: float | None = None


def checked_schedule(
    problem: Problem, data_free: DataFree, bounds: Bounds, logs: Logs, synthetic: Callable[[], Batch | None]
) -> Loop:
    """Return the vectorised path, unless it gives another sum than the loop on a synthetic batch."""
    trials = _TRIALS.setdefault(problem.model, {})
    kinds = tuple((name, p.dtype, p.device, p.stride()) for name, p in problem.parameters.items())
    key = code_of(problem.loss_fn), problem.model.training, kinds
    if key not in trials and data_free.known and (batch := synthetic()):
        trials[key] = _try_both_paths(problem, data_free, bounds, batch)
    if (trial := trials.get(key, _Trial())).paths_agree:
        return Schedule(problem, data_free, bounds, logs, trial.kept_per_value)
    loop = Loop(problem, data_free, bounds, logs)
    loop.source = source_of([], problem.loss_fn)
    loop.reason = (
        f"the vectorised pass differs from the loop on a synthetic batch, for the loss{at(loop.source)}"
    )
    return loop


class _Sketches(Totals):
    """Spares the loop a sum as large as the model, beside a gradient of that size."""

    def sums(self) -> dict[str, Tensor]:
        return self._sums

    def _add_scaled(self, name: str, grad: Tensor, factor: float) -> None:
        super()._add_scaled(name, sketch(grad), factor)


class _Weighed(GroupTotals):
    kept = 0

    def sums(self) -> dict[str, Tensor]:
        return {name: sketch(total) for name, total in self._sums.items()}

    def add_group(self, losses: Tensor, gradients: dict[str, list[Part]]) -> tuple[Tensor, list[int]]:
        self.kept += sum(t.nbytes for parts in gradients.values() for part in parts for t in part.tensors())
        return super().add_group(losses, gradients)


def _try_both_paths(problem: Problem, data_free: DataFree, bounds: Bounds, batch: Batch) -> _Trial:
    def sums(path: type[Loop], totals: Totals, batch: Batch) -> dict[str, Tensor]:
        trial = copy.copy(problem)
        trial.is_synthetic = True
        trial.randomness = Randomness(problem.state.devices, problem.state.reach.generators)
        samples = path(trial, data_free, bounds, Logs())
        samples.totals = totals
        samples.run(batch)
        return totals.sums()

    def by_loop(batch: Batch) -> dict[str, Tensor]:
        return sums(Loop, _Sketches(problem.parameters, bounds), batch)

    def gap_to(other: dict[str, Tensor]) -> float:
        gaps = (alone.get(name, 0) - other.get(name, 0) for name in alone.keys() | other.keys())
        return math.hypot(*map(vector_norm, gaps))

    def is_rounding(gap: float) -> bool:
        try:
            return gap <= _MOST_ROUNDING * size and gap <= 2 * gap_to(by_loop(_nudged(batch)))
        except Exception:
            # The loss refuses the nudged values, so nothing excuses the gap.
            return False

    try:
        alone = by_loop(batch)
    except Exception:
        # A loss may reject made-up values, and then nothing can be compared. Its own faults show on records.
        return _Trial()
    size = math.hypot(*map(vector_norm, alone.values()))
    allowed = _AGREEMENT * size + 1e-5 * min(1, bounds.sensitivity)
    weighed = _Weighed(problem.parameters, bounds)
    gap = gap_to(sums(Schedule, weighed, batch))
    # A loss that differs from itself, as with `torch.seed()`, says nothing of the paths.
    agrees = (
        gap <= allowed
        or is_rounding(gap)
        or not all(gap_to(by_loop(batch)) <= allowed for _ in range(_REPEATS))
    )
    return _Trial(agrees, weighed.kept / max(1, values_in(batch)))


def _nudged(batch: Batch) -> Batch:
    """Move each value by a rounding error, except whole numbers, which may be labels or masks."""

    def nudge(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        moved = value * (1 + max(_NUDGE, torch.finfo(value.dtype).eps))
        return value.where(value == value.round(), moved)

    return Batch(batch.build(nudge(value) for _, value in batch.fields))
