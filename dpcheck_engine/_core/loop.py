"""Each sample's gradient by plain autograd, on a batch that holds it alone: the definition."""

import functools
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from dpcheck_engine._base import internals
from dpcheck_engine._base.batch import Batch
from dpcheck_engine._base.nested import map_tensors
from dpcheck_engine._base.snapshot import Slot, Write
from dpcheck_engine._base.source import Source
from dpcheck_engine._core.bounds import Bounds
from dpcheck_engine._core.clipping import Totals
from dpcheck_engine._core.data_free import DataFree
from dpcheck_engine._core.extras import Extras, of_one_sample
from dpcheck_engine._core.logs import Logs
from dpcheck_engine._core.problem import Leak, Problem
from dpcheck_engine._core.taint import Taint
from dpcheck_engine._core.terms import Terms, split_gradients


class Loop:
    """Runs physical batches into one set of totals.

    Attributes:
        norms: Each sample's norm, in the order given.
        losses: Each sample's loss.
        extras: What the loss returned beside each.
        missed: Whether a sample has shown a term or a write for which a template was needed.
        reason: Why samples ran one at a time, where they were meant to run together.
        source: The line behind that.
    """

    def __init__(self, problem: Problem, data_free: DataFree, bounds: Bounds, logs: Logs) -> None:
        self.problem, self.data_free, self.logs = problem, data_free, logs
        self.totals = Totals(problem.parameters, bounds)
        self.norms: list[float] = []
        self.losses: list[float] = []
        self.extras = Extras()
        self.missed = False
        self.reason: str | None = None
        self.source: Source | None = None
        self._start = 0

    def run(self, batch: Batch) -> None:
        self._start = len(self.norms)
        self.norms += [math.nan] * batch.size
        self.losses += [math.nan] * batch.size
        self.problem.randomness.next_batch(batch.size)
        for index in self._run_together(batch):
            try:
                loss, gradient = self._gradient(batch, index)
            except Exception as error:
                error.add_note(f"Raised on a batch that holds sample {index} alone.")
                raise
            with torch.no_grad(), internals.no_autocast():
                self.norms[self._start + index] = self.totals.add(loss, gradient)
            self.losses[self._start + index] = loss
            del gradient  # It is as large as the model, and the next sample needs the room.

    def _run_together(self, batch: Batch) -> list[int]:
        """Add the samples for which there is a faster way, and return the others."""
        return list(range(batch.size))

    def _gradient(self, batch: Batch, index: int) -> tuple[float, dict[str, Tensor]]:
        """Return a sample's loss, and its gradient less the penalty."""
        problem, state = self.problem, self.problem.state
        again = functools.partial(batch.alone, index)
        with problem.isolated(), problem.randomness.of_samples([index]):
            fields = batch.sample(index)
            taint = Taint(state, problem.randomness, fields, synthetic=problem.is_synthetic)
            with taint, Terms(taint) as tracker:
                loss, extras = problem.loss_with_extras(batch.build(fields))
            self.extras.add([self._start + index], of_one_sample(extras))
            forward = state.changes()
            if leaks := _registered(taint.leaked(forward)) or self.data_free.unexpected(forward):
                raise Leak(leaks, again)

            terms = tracker.of(loss)
            taint.following = False
            with taint, tracker:
                found, own_terms = split_gradients(loss, terms, problem.parameters)
            writes = state.changes()
            if leaks := _registered(writes.keys() - forward.keys()):
                raise Leak(leaks, again)

            self._note_missed(writes, has_terms=bool(own_terms))
            # A checkpoint repeats its writes in the backward pass, so expected ones count as before it.
            writes |= {slot: write for slot, write in forward.items() if slot in self.data_free.writes}
            for slot, entries in self.logs.note(writes, self.data_free, taint, again).items():
                self._log(slot, index, map_tensors(lambda tensor: tensor.detach().clone(), entries))
            gradient = {name: grad.detach().to_dense() for name, grad in found.items()}
            for name, left in self.data_free.beyond_penalty(own_terms).items():
                gradient[name] = gradient[name] + left if name in gradient else left.to_dense()
            return float(loss.detach()), gradient

    def _note_missed(self, writes: Mapping[Slot, Write], *, has_terms: bool) -> None:
        self.missed |= not self.data_free.known and (has_terms or bool(_registered(writes)))

    def _log(self, slot: Slot, index: int, entries: list[object]) -> None:
        self.logs.entries.setdefault(slot, {})[self._start + index] = entries


def _registered(slots: Iterable[Slot]) -> set[Slot]:
    return {slot for slot in slots if slot.is_registered}
