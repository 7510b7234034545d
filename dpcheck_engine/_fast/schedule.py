"""Decides which samples run together, and which alone.

A sample goes to the loop only for what its own pass does, so no record decides how another is computed.
"""

import copy
import functools
import math
from collections.abc import Callable

import torch
from torch.linalg import vector_norm
from torch.utils.weak import WeakIdKeyDictionary

from dpcheck_engine._base import internals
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
from dpcheck_engine._fast.totals import GroupTotals
from dpcheck_engine._fast.vectorised import Abandoned, run_together

# Beyond this many groups, samples count as running one at a time if they average fewer than two a group.
_FEW_GROUPS = 8
# Values in all samples' convolution gradients together, beyond which a batch runs in two halves.
_MANY_FILTER_VALUES = 1 << 24
# The paths agree to this share of the sum, which half precision needs. A wrong layout is off by far more.
_AGREEMENT = 0.05
# Two runs of a random loss can agree by chance, so one repeat does not show that a loss is steady.
_REPEATS = 8
# For each model: whether the paths agreed, by loss and by what else chooses kernels.
_VERDICTS = WeakIdKeyDictionary()


class Schedule(Loop):
    totals: GroupTotals

    def __init__(self, problem: Problem, data_free: DataFree, bounds: Bounds, logs: Logs) -> None:
        super().__init__(problem, data_free, bounds, logs)
        self.totals = GroupTotals(problem.parameters, bounds)

    def _run_together(self, batch: Batch) -> list[int]:
        pending = self._first_groups(batch.size)
        spare_groups = max(_FEW_GROUPS, batch.size // 2) - 1
        alone: list[int] = []
        while pending:
            samples = pending.pop()
            note = functools.partial(self.logs.note, batch=functools.partial(batch.alone, samples[0]))
            try:
                outcome = run_together(self.problem, self.data_free, batch, samples, note)
            except Abandoned as stop:
                groups = stop.groups or []
                spare_groups -= max(0, len(groups) - 1)
                if not groups or (stop.is_branch and (spare_groups < 0 or stop.is_continuous)):
                    self._give_reason(stop)
                pending += [[samples[i] for i in group] for group in groups]
                alone += [] if groups else samples
                continue
            with torch.no_grad(), internals.no_autocast():
                norms, doubtful = self.totals.add_group(outcome.losses, outcome.gradients)
            for sample, norm, loss in zip(samples, norms.tolist(), outcome.losses.tolist(), strict=True):
                self.norms[self._start + sample], self.losses[self._start + sample] = norm, loss
            self.extras.add([self._start + sample for sample in samples], outcome.extras)
            for slot, by_sample in outcome.logged.items():
                for sample, entries in zip(samples, by_sample, strict=True):
                    self._log(slot, sample, entries)
            self.missed |= not self.data_free.known and outcome.needs_template
            alone += [samples[i] for i in doubtful]
        return sorted(alone)

    def _first_groups(self, size: int) -> list[list[int]]:
        """Convolutions keep about as much for their norms as for the backward pass, so they get halves."""
        samples = list(range(size))
        filters = sum(p.numel() for p in self.problem.parameters.values() if p.ndim > 3)
        if size >= 8 and filters * size > _MANY_FILTER_VALUES:
            return [samples[size // 2 :], samples[: size // 2]]
        return [samples] if samples else []

    def _give_reason(self, stop: Abandoned) -> None:
        if self.reason is None:
            self.reason, self.source = f"{stop}{at(stop.source)}", stop.source


def checked_schedule(
    problem: Problem, data_free: DataFree, bounds: Bounds, logs: Logs, synthetic: Callable[[], Batch | None]
) -> Loop:
    """Return the vectorised path, unless it gives another sum than the loop on a synthetic batch."""
    verdicts = _VERDICTS.setdefault(problem.model, {})
    kinds = tuple((name, p.dtype, p.device, p.stride()) for name, p in problem.parameters.items())
    key = code_of(problem.loss_fn), problem.model.training, kinds
    if key not in verdicts and data_free.known and (batch := synthetic()):
        verdicts[key] = _paths_agree(problem, data_free, bounds, batch)
    if verdicts.get(key, True):
        return Schedule(problem, data_free, bounds, logs)
    loop = Loop(problem, data_free, bounds, logs)
    loop.source = source_of([], problem.loss_fn)
    loop.reason = (
        f"the vectorised pass differs from the loop on a synthetic batch, for the loss{at(loop.source)}"
    )
    return loop


class _Sketches(Totals):
    """Spares the loop a sum as large as the model, beside a gradient of that size."""

    def sums(self) -> dict[str, torch.Tensor]:
        return self._sums

    def _add_scaled(self, name: str, grad: torch.Tensor, factor: float) -> None:
        super()._add_scaled(name, sketch(grad), factor)


def _paths_agree(problem: Problem, data_free: DataFree, bounds: Bounds, batch: Batch) -> bool:
    def sums(path: type[Loop]) -> dict[str, torch.Tensor]:
        trial = copy.copy(problem)
        trial.randomness = Randomness(problem.state.devices, problem.state.reach.generators)
        samples = path(trial, data_free, bounds, Logs())
        if path is Loop:
            samples.totals = _Sketches(problem.parameters, bounds)
        samples.run(batch)
        return {name: sketch(total) for name, total in samples.totals.sums().items()}

    def agree(one: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> bool:
        gaps = (one.get(name, 0) - other.get(name, 0) for name in one.keys() | other.keys())
        gap, size = (math.hypot(*map(vector_norm, each)) for each in (gaps, one.values()))
        return gap <= _AGREEMENT * size + 1e-5 * min(1, bounds.sensitivity)

    try:
        alone = sums(Loop)
    except Exception:
        # A loss may reject made-up values, and then nothing can be compared. Its own faults show on records.
        return True
    # A loss that differs from itself, as with `torch.seed()`, says nothing of the paths.
    return agree(alone, sums(Schedule)) or not all(agree(alone, sums(Loop)) for _ in range(_REPEATS))
