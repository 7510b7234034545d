"""What a module can reach around one of the loop's calls, which the engine's pass must find as it was."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from dpcheck.tracing.id_table import IdTable
from dpcheck.tracing.torch_internals import storage_of
from dpcheck_engine._base.internals import is_borrowed
from dpcheck_engine._base.nested import children_of
from dpcheck_engine._base.reach import Reach
from dpcheck_engine._base.snapshot import Slot, Snapshot, Write
from dpcheck_engine._base.tables import ABSENT

clock = itertools.count(1).__next__


class CallState:
    """`others` are objects that the call is given. `writes` says when the loop last wrote each storage."""

    def __init__(self, module: nn.Module, others: list[Any], writes: IdTable[int]) -> None:
        self._roots, self._writes, self._time = (module, others), writes, clock()
        self.begin_again()

    def begin_again(self) -> None:
        self._snapshot = self._take()
        self._done: dict[Slot, Write] = {}
        self._undo: dict[Slot, Write] = {}

    def _take(self) -> Snapshot:
        snapshot = Snapshot(Reach(*self._roots))
        for saved in snapshot.tensors:
            # No mode sees a write by a kernel into a buffer, or one through NumPy.
            is_exposed = saved.slot.is_registered or is_borrowed(saved.tensor)
            if is_exposed and not isinstance(saved.tensor, nn.Parameter):
                saved.protect()
        return snapshot

    @property
    def has_written(self) -> bool:
        return bool(self._undo)

    def before_write(self, tensor: Tensor) -> None:
        self._snapshot.protect(tensor, made_here=True)

    def finish(self) -> None:
        """Learn how to take back the call's writes."""
        if not (writes := self._snapshot.changes()):
            return
        self._done = writes
        before, self._snapshot = self._snapshot, self._take()
        for saved in before.tensors:
            if saved.slot in writes:
                self.before_write(saved.tensor)
        before.restore()
        self._undo = self._snapshot.changes()
        # Until the step, the loop may read what the call left.
        for write in writes.values():
            write.apply()

    def follow(self, read: Callable[[nn.Module, str, Any], Any], *, hides: bool) -> None:
        """Leave nothing of a call on data that Python could read unseen.

        `read` is told of each tensor or number that the call left as an attribute, and returns what is to
        stand there. If it `hides`, writes of other Python values are taken back at once.
        """
        parts = {id(vars(part)): part for part in self._roots[0].modules()} if self._done else {}
        for slot, write in self._done.items():
            if slot.holder in parts and isinstance(write.value, Tensor | int | float):
                vars(parts[slot.holder])[slot.key] = read(parts[slot.holder], slot.key, write.value)
            if hides and not _is_followed(write.value, slot.holder in parts) and slot in self._undo:
                self._undo[slot].apply()
        if self._done:
            self._done, self._snapshot = {}, self._take()

    def undo(self) -> list[str]:
        """Take back the call's writes, and return the names of what has been changed since it."""
        changed = self._snapshot.changes()
        for slot, write in self._undo.items():
            if slot not in changed:
                write.apply()
        # The tape holds each call's modes.
        names = [slot.name for slot in changed if slot.key != "training"]
        for saved in self._snapshot.tensors:
            is_toggled = saved.leaf and saved.requires_grad != saved.tensor.requires_grad
            if is_toggled or (self._writes.get(storage_of(saved.tensor)) or 0) > self._time:
                names.append(saved.slot.name)
        return names


def _is_followed(value: Any, is_attribute: bool) -> bool:
    if is_attribute and type(value) is not bool and isinstance(value, int | float):
        return True
    parts = children_of(value)
    if parts is None:
        return isinstance(value, Tensor | nn.Module) or value is None or value is ABSENT
    return all(_is_followed(part, False) for part in parts.values())
