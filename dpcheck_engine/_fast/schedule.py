"""Decides which samples run together, and which alone.

A sample goes to the loop only for what its own pass does, so no record decides how another is computed.
"""

import functools

import torch
from torch import Tensor

from dpcheck_engine._base import internals
from dpcheck_engine._base.batch import Batch
from dpcheck_engine._base.source import at
from dpcheck_engine._core.bounds import Bounds
from dpcheck_engine._core.data_free import DataFree
from dpcheck_engine._core.logs import Logs
from dpcheck_engine._core.loop import Loop
from dpcheck_engine._core.problem import Problem
from dpcheck_engine._fast.totals import GroupTotals
from dpcheck_engine._fast.vectorised import Abandoned, run_together

# Beyond this many groups, samples count as running one at a time if they average fewer than two a group.
_FEW_GROUPS = 8
# Bytes kept for the norms, below which halves are not worth their time in Python.
_MUCH_ON_HOST, _MUCH_ON_DEVICE = 1 << 26, 1 << 30
# The first half's sum stays beside the second's activations, so halves need this many times its size to gain.
_SUM_COPIES = 3


class Schedule(Loop):
    """`kept_per_value` estimates the bytes that a pass keeps for the norms, for each value in its batch."""

    totals: GroupTotals

    def __init__(
        self,
        problem: Problem,
        data_free: DataFree,
        bounds: Bounds,
        logs: Logs,
        kept_per_value: float | None = None,
    ) -> None:
        super().__init__(problem, data_free, bounds, logs)
        self.totals, self._kept_per_value = GroupTotals(problem.parameters, bounds), kept_per_value

    def _run_together(self, batch: Batch) -> list[int]:
        pending = self._first_groups(batch)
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

    def _first_groups(self, batch: Batch) -> list[list[int]]:
        """A plain backward pass frees what this one keeps for the norms, so a large batch gets halves."""
        size, samples, parameters = batch.size, list(range(batch.size)), self.problem.parameters.values()
        much = _MUCH_ON_HOST if next(iter(parameters)).is_cpu else _MUCH_ON_DEVICE
        if self._kept_per_value is None:
            # With no trial to go by, each sample is taken to keep a gradient of every filter.
            kept: float = size * sum(p.numel() * p.itemsize for p in parameters if p.ndim > 3)
        else:
            kept = self._kept_per_value * values_in(batch)
        if size > 1 and kept > much and kept > _SUM_COPIES * sum(p.numel() * p.itemsize for p in parameters):
            return [samples[size // 2 :], samples[: size // 2]]
        return [samples] if samples else []

    def _give_reason(self, stop: Abandoned) -> None:
        if self.reason is None:
            self.reason, self.source = f"{stop}{at(stop.source)}", stop.source


def values_in(batch: Batch) -> int:
    return sum(value.numel() if isinstance(value, Tensor) else batch.size for _, value in batch.fields)
