"""Follows the steps of the optimizers that really move the weights, and whose data their state holds."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dpcheck.rules._rule import Fault
from dpcheck.watching.events import FrozenMoved, Release, Scheduled, Update
from dpcheck.watching.labels import (
    NOTHING,
    TRAINED,
    Labels,
    RawUpdate,
    Sample,
    Stint,
    clock,
    of_type,
    samples_in,
)
from dpcheck.watching.models import held_by
from dpcheck.watching.optimizer_checks import check_plain_optimizer
from dpcheck.watching.sites import here
from dpcheck.watching.tables import IdTable
from dpcheck_engine._base.values import same

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop

_MOST_VISITED = 1024


class Updates:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.stepped: IdTable[int] = IdTable()
        self.checked: IdTable[int] = IdTable()
        self._scheduled: IdTable[int] = IdTable()
        self._has_scheduler: IdTable[set[str]] = IdTable()
        # Optimizers whose gradients are noised and not yet applied.
        self._released: IdTable[bool] = IdTable()
        self._running: IdTable[tuple[Labels, list[tuple[Tensor, Tensor]], bool]] = IdTable()
        # State that passed between datasets with no engine in sight, which a later private step excuses.
        self.warm_ups: dict[object, Fault] = {}

    def expect(self, optimizer: Any) -> None:
        self._released[optimizer] = True

    def before(self, optimizer: Any, *, follows_ops: bool = False) -> None:
        """`follows_ops` says that the step's own writes are seen, as for a class of the script's."""
        loop, held = self._loop, held_by(optimizer)
        moving = [parameter for parameter in held if parameter.grad is not None]
        release = loop.accounts.last_release if self._released.pop(optimizer) else None
        labels = loop.flow.labels(*(parameter.grad for parameter in moving))
        left = NOTHING
        if moving and not follows_ops:
            raw = [parameter for parameter in moving if samples_in(loop.flow.labels(parameter.grad))]
            left = loop.raw_updates.record(raw, labels, optimizer) if raw else NOTHING
        if release is None:
            check_plain_optimizer(loop, optimizer)
            samples = samples_in(labels)
            for sample in samples:
                sample.plain_steps += 1
        else:
            samples, moving = release.samples, release.parameters
            left |= {TRAINED}
            self.warm_ups.clear()
        if moving and samples:
            left |= self._stint(optimizer, moving, samples, release)
        frozen = [p for p in held if release and not p.requires_grad and p.grad is not None]
        self._running[optimizer] = left, [(p, p.detach().clone()) for p in frozen], release is not None

    def after(self, optimizer: Any) -> bool:
        """Return whether the step was a private one."""
        loop, running = self._loop, self._running.pop(optimizer)
        if running is None:
            return False
        (left, frozen, private), flow = running, loop.flow
        self.stepped[optimizer] = clock()
        stints = frozenset(of_type(Stint, left))
        for parameter in held_by(optimizer):
            if parameter.grad is not None:
                flow.mark(parameter, left - stints)
                for tensor in state_of(optimizer, [parameter]):
                    kept = flow.labels(tensor)
                    if not left <= kept:
                        flow.mark(
                            tensor,
                            left | (kept - set(of_type(Stint, kept)) if stints else kept),
                            replace=True,
                        )
        if moved := [parameter for parameter, before in frozen if not same(parameter, before)]:
            release = loop.accounts.last_release
            named = release.step.named if release and release.step else {}
            loop.emit(FrozenMoved({n: p for n, p in named.items() if any(p is m for m in moved)}, here()))
        if not private:
            loop.count_plain_step()
        return private

    def _stint(
        self, optimizer: Any, moving: list[Tensor], samples: list[Sample], release: Release | None
    ) -> Labels:
        loop, private = self._loop, release is not None
        sample = max(samples, key=lambda s: (s.origin == "loader", s.origin == "cut", s.time))
        carried = of_type(Stint, loop.flow.labels(*state_of(optimizer, moving)))
        visited, sole = [], True
        for earlier in carried:
            overwritten = loop.history.site("overwritten", *moving, after=earlier.last_step)
            new_weights = overwritten is not None or all(
                earlier.parameter() is not p for p in held_by(optimizer)
            )
            starts_afresh = overwritten is not None and not of_type(RawUpdate, loop.flow.labels(*moving))
            if self._is_other_dataset(sample, earlier, new_weights) or (
                starts_afresh and not earlier.private and earlier.is_sole and _are_apart(sample, earlier.last)
            ):
                update = Update(
                    optimizer=optimizer,
                    earlier=earlier,
                    sample=sample,
                    private=private,
                    new_weights=new_weights,
                    overwritten=overwritten,
                    site=here(),
                )
                loop.emit(update)
            if new_weights:
                continue
            sole = earlier.is_sole and earlier.last is sample
            if sample.records is earlier.last.records and private == earlier.private and len(carried) == 1:
                earlier.last, earlier.is_sole, earlier.last_step = sample, sole, clock()
                return frozenset([earlier])
            visited = [
                records for records in earlier.visited[-_MOST_VISITED:] if records is not sample.records
            ]
        stint = Stint(
            visited=[*visited, sample.records],
            last=sample,
            is_sole=sole,
            private=private,
            parameter=weakref.ref(moving[0]),
            last_step=clock(),
        )
        return frozenset([stint])

    def _is_other_dataset(self, sample: Sample, earlier: Stint, new_weights: bool) -> bool:
        last, are_whole = earlier.last, "whole" in (sample.origin, earlier.last.origin)
        if not new_weights:
            # One whole tensor after another may be owners, or mere batches.
            return not are_whole and not sample.records.overlaps(last.records)
        # Rows that were all the data for several steps are an owner's, even if all owners share one tensor.
        rows = [each.tensor() for each in (last, sample) if each.tensor is not None]
        if earlier.is_sole and last.plain_steps > 1 and len(rows) == 2 and all(r is not None for r in rows):
            return not self._loop.catalogue.of(rows[0]).overlaps(self._loop.catalogue.of(rows[1]))
        # Tensors that are seen only once may be the batches of an endless stream.
        is_stream = are_whole and max(last.plain_steps, sample.plain_steps) < 2
        return not is_stream and not any(map(sample.records.overlaps, earlier.visited))

    def scheduler_built(self, scheduler: Any, optimizer: Any, kind: str) -> None:
        self._scheduled[scheduler] = clock()
        self._has_scheduler.setdefault(optimizer, set()).add(kind)

    def scheduler_steps(self, scheduler: Any, optimizer: Any, kind: str) -> None:
        since, own = self._scheduled.get(scheduler), self.stepped.get(optimizer)
        self.scheduler_built(scheduler, optimizer, kind)
        if since is None or (own or 0) > since:
            return
        held = held_by(optimizer)
        for other, time in self.stepped.items():
            if time < since or kind in (self._has_scheduler.get(other) or ()):
                continue
            if (kind == "learning rate") == hasattr(other, "original_optimizer"):
                continue
            theirs = held_by(other)
            copies = own is None and [p.shape for p in held] == [p.shape for p in theirs]
            is_same = kind == "learning rate" and other.param_groups[0] is optimizer.param_groups[0]
            if not is_same and (copies or set(map(id, held)) & set(map(id, theirs))):
                self._loop.emit(Scheduled(scheduler=scheduler, active=other, site=here()))


def _are_apart(one: Sample, other: Sample) -> bool:
    """Tell whether two tensors or slices, each of which was all the data for a turn, share no record."""
    if one.span and other.span and one.records is other.records:
        return one.span.stop <= other.span.start or other.span.stop <= one.span.start
    return one.origin == other.origin == "whole" and not one.records.overlaps(other.records)


def state_of(optimizer: Any, parameters: list[Tensor]) -> list[Tensor]:
    """Return the tensors in which an optimizer remembers gradients. A count of steps is none."""
    states = (optimizer.state.get(parameter) for parameter in parameters)
    return [
        value
        for state in states
        if isinstance(state, dict)
        for key, value in state.items()
        if isinstance(value, Tensor) and value.dim() and key != "step"
    ]
