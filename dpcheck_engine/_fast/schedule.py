"""Decides which samples run together, and which alone."""

from __future__ import annotations

import math

import torch

from dpcheck_engine._base import internals
from dpcheck_engine._base.source import Source
from dpcheck_engine._core.batch import Batch
from dpcheck_engine._core.loop import run_alone
from dpcheck_engine._core.problem import Problem
from dpcheck_engine._fast.totals import Totals
from dpcheck_engine._fast.vectorised import Abandoned, Outcome, run_together
from dpcheck_engine._penalty.search import Rehearsal, rehearse, stands_for
from dpcheck_engine._penalty.template import Template

# Up to this many groups always run as groups. Beyond it, they must hold two samples on average.
_FEW_GROUPS = 8
# Values in all samples' convolution gradients together, beyond which a batch runs in two halves.
_MANY_FILTER_VALUES = 1 << 24


class Schedule:
    """Runs physical batches into one set of totals.

    Attributes:
        norms: Each sample's norm, in the order given.
        losses: Each sample's loss.
        reason: Why the vectorised path first gave up.
        source: Where it did.
    """

    def __init__(self, problem: Problem, template: Template | None, totals: Totals) -> None:
        self._problem, self._template, self._totals = problem, template, totals
        self._rehearsal = Rehearsal()
        if template is not None:
            template.begin_step()
            idle = template.idle is not None
            self._rehearsal = Rehearsal(known=True, assumed=True) if idle else rehearse(problem, template)
        self.norms: list[float] = []
        self.losses: list[float] = []
        self.reason: str | None = None
        self.source: Source | None = None

    def run(self, batch: Batch) -> None:
        start = len(self.norms)
        self.norms += [math.nan] * batch.size
        self.losses += [math.nan] * batch.size
        self._problem.draws.next_batch(batch.size)
        pending = self._first_groups(batch.size)
        spare_groups = max(_FEW_GROUPS, batch.size // 2) - 1
        alone: list[int] = []
        while pending:
            samples = pending.pop()
            try:
                losses, gradients, _ = self._run_together(batch, samples)
            except Abandoned as stop:
                if stop.groups and len(stop.groups) - 1 <= spare_groups:
                    spare_groups -= len(stop.groups) - 1
                    pending += [[samples[i] for i in group] for group in stop.groups]
                else:
                    self._note(stop)
                    alone += samples
                continue
            with torch.no_grad(), internals.no_autocast():
                norms, doubtful = self._totals.add_group(losses, gradients)
            for sample, norm, loss in zip(samples, norms.tolist(), losses.tolist(), strict=True):
                self.norms[start + sample], self.losses[start + sample] = norm, loss
            alone += [samples[i] for i in doubtful]
        for sample in sorted(alone):
            self.losses[start + sample], self.norms[start + sample] = self._run_alone(batch, sample)

    def rehearsal(self) -> Rehearsal:
        """Return the data-free part of the call, and run the template if no pass has stood for it."""
        if self._rehearsal.assumed:
            assert self._template is not None
            self._rehearsal = rehearse(self._problem, self._template)
        return self._rehearsal

    def _run_together(self, batch: Batch, samples: list[int]) -> Outcome:
        if self._rehearsal.assumed:
            assert self._template is not None
            try:
                outcome = run_together(self._problem, self._rehearsal, batch, samples)
            except Abandoned:
                if self.rehearsal().idle:
                    raise
            else:
                self._rehearsal.assumed = not stands_for(self._template, batch, outcome.graph)
                if self.rehearsal().idle:
                    return outcome
                del outcome
        return run_together(self._problem, self._rehearsal, batch, samples)

    def _first_groups(self, size: int) -> list[list[int]]:
        """Convolutions keep about as much for their norms as for the backward pass, so they get halves."""
        samples = list(range(size))
        filters = sum(p.numel() for p in self._problem.parameters.values() if p.ndim > 3)
        if size >= 8 and filters * size > _MANY_FILTER_VALUES:
            return [samples[size // 2 :], samples[: size // 2]]
        return [samples] if samples else []

    def _run_alone(self, batch: Batch, sample: int) -> tuple[float, float]:
        try:
            loss, gradient = run_alone(self._problem, self._rehearsal, batch, sample)
        except Exception as error:
            error.add_note(f"Raised on a batch that holds sample {sample} alone.")
            raise
        with torch.no_grad(), internals.no_autocast():
            return float(loss), self._totals.add_one(float(loss), gradient)

    def _note(self, stop: Abandoned) -> None:
        if self.reason is None:
            self.source = stop.source
            self.reason = f"{stop} at {self.source[0]}:{self.source[1]}" if self.source else str(stop)
