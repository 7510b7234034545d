"""What stays the same for every pass of one call, and the isolation of each pass."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck_engine._base import internals, observer
from dpcheck_engine._base.errors import IteratorError, listed
from dpcheck_engine._base.generators import secretly_seeded
from dpcheck_engine._base.holding import position_of, rewindable, too_much_to_copy, writable
from dpcheck_engine._base.reach import Reach
from dpcheck_engine._base.results import loss_and_extras
from dpcheck_engine._base.snapshot import Slot, Snapshot, Write
from dpcheck_engine._base.source import source_of
from dpcheck_engine._base.tables import Held
from dpcheck_engine._base.units import Unit, records_of
from dpcheck_engine._core.backward import checked_loss, grads_set_aside, hooks_set_aside
from dpcheck_engine._core.bounds import trainable
from dpcheck_engine._core.randomness import Randomness

LossFn = Callable[[Any, Any], Tensor | tuple[Tensor, Any]]


class Leak(Exception):
    """Data was written into these slots. Each of `batches` makes a batch on which that may be seen."""

    def __init__(self, slots: Iterable[Slot], *batches: Callable[[], Any]) -> None:
        self.slots, self.batches = set(slots), batches


class Problem:
    """A model and a loss, in the one state from which every pass starts.

    Attributes:
        unfrozen: The names of the frozen tensors that a pass left trainable.
        is_observed: Whether the loss also has an ordinary run, which is where its logs come from.
        is_synthetic: Whether its batches are made up, and so may hold what the model cannot take.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFn, state: Snapshot, locked: list[Held]) -> None:
        self._locked = locked
        self.model, self.loss_fn, self.state = model, loss_fn, state
        self.parameters = trainable(model)
        self.randomness = Randomness(state.devices, state.reach.generators)
        self.unfrozen: set[str] = set()
        self.is_observed, self.is_synthetic = observer.is_hiding(), False
        self._frozen = [saved for saved in state.tensors if not saved.requires_grad]
        self._positions = [(held, position_of(held.live)) for held in state.reach.loose_iterators]
        self._written_by_reading: dict[Slot, Write] = {}

    @classmethod
    @contextlib.contextmanager
    def of(
        cls, model: nn.Module, loss_fn: LossFn, key: bytes | None, records: object = None
    ) -> Iterator[Problem]:
        """With a `key`, all random numbers come from it, and the user's generators are left alone."""
        check_loss_fn(loss_fn)
        if torch.is_inference_mode_enabled():
            raise RuntimeError("gradients cannot be computed under torch.inference_mode()")
        reach = Reach(model, loss_fn, records)
        locked = too_much_to_copy(reach.arrays)
        with rewindable(reach, strict=True), writable(locked, False), internals.modes_kept():
            state = Snapshot(reach)
            with secretly_seeded(key, state.devices, reach.generators) if key else contextlib.nullcontext():
                problem = cls(model, loss_fn, state, locked)
                try:
                    yield problem
                except BaseException as error:
                    state.restore()  # An interrupt may have cut a pass's own restoring short.
                    if locked and "read-only" in str(error):
                        names = listed(held.name for held in locked)
                        error.add_note(f"{names}: arrays this large or many cannot be written.")
                    raise
                finally:
                    problem._apply_reading()

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Run a pass that leaves no trace, however it ends."""
        parameters = self.parameters.values()
        try:
            with (
                torch.enable_grad(),
                _op_by_op(),
                # A GPU's own thread would run the loss's code beside this one, and on after an interrupt.
                torch.autograd.set_multithreading_enabled(False),
                grads_set_aside(parameters),
                hooks_set_aside(parameters),
                internals.modes_kept(),
            ):
                yield
        finally:
            self.unfrozen.update(
                s.slot.name for s in self._frozen if s.tensor.requires_grad and s.tensor.is_leaf
            )
            self.state.restore()
            torch.clear_autocast_cache()

    def loss(self, batch: Any) -> Tensor:
        return self.loss_with_extras(batch)[0]

    def loss_with_extras(self, batch: Any) -> tuple[Tensor, Any]:
        given = records_of(batch.records, 0) if isinstance(batch, Unit) else batch
        loss, extras = loss_and_extras(self.loss_fn(self.model, given))
        return checked_loss(loss), extras

    def check_iterators(self) -> None:
        """Raise if a pass has moved an iterator that nothing can put back."""
        if names := [held.name for held, position in self._positions if position_of(held.live) != position]:
            raise IteratorError(names, source_of([], self.loss_fn))

    def read(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield the batches. What a dataset writes while it is read is kept, and hidden from the passes."""
        source, end = iter(batches), object()
        while True:
            self._apply_reading()
            with writable(self._locked, True):
                batch = next(source, end)
            if writes := self.state.changes():
                self._written_by_reading = writes
                self.state.restore()
            if batch is end:
                return
            yield batch

    def _apply_reading(self) -> None:
        writes, self._written_by_reading = self._written_by_reading, {}
        for write in writes.values():
            write.apply()


def check_loss_fn(loss_fn: Any) -> None:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable as loss_fn(model, batch), not {loss_fn!r}")


@contextlib.contextmanager
def _op_by_op() -> Iterator[None]:
    """Switch off the compilers, which would fuse ops into kernels that no mode sees."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if internals.DYNAMO in sys.modules:  # Otherwise nothing is compiled, and importing it takes seconds.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
