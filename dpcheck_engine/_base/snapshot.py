"""A snapshot of all that a model and its loss can reach. It shows what a pass wrote, and undoes it.

Dense tensors are copied only when they are about to be written, so a large model costs no memory here.
"""

import contextlib
import copy
import functools
import math
import operator
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpcheck_engine._base import internals
from dpcheck_engine._base.nested import ATOMS, is_array
from dpcheck_engine._base.reach import Reach
from dpcheck_engine._base.tables import ABSENT, Owner, Table, View, assign, entries_of, items_of, plain_type
from dpcheck_engine._base.values import overwrite, same

_SMALL = 1 << 12


class Slot(NamedTuple):
    """A place that holds a value: a tensor, an array, a collection, or one entry of a table."""

    name: str
    owner: Owner
    holder: int
    key: Any = None

    @property
    def is_registered(self) -> bool:
        """Whether it is a parameter or a buffer of the model."""
        return self.owner >= Owner.UNSAVED_BUFFER


class Write(NamedTuple):
    """A slot's new value, and a function that puts it there. `replaces` is False for a change in place.

    `now` returns the write of whatever the slot holds at that time.
    """

    value: Any
    apply: Callable[[], None]
    now: "Callable[[], Write]"
    replaces: bool = False


class SavedTensor:
    """The values, the metadata and the gradient of one tensor."""

    def __init__(self, slot: Slot, tensor: Tensor) -> None:
        self.slot, self.tensor, self.alias = slot, tensor, tensor.data
        self.leaf, self.requires_grad = tensor.is_leaf, tensor.requires_grad
        self.grad = tensor.grad if self.leaf else None
        self.is_dense = tensor.layout == torch.strided and not tensor.is_nested
        # A sparse tensor has several storages, and an op may replace them, so it is copied at once.
        # So is a small buffer, which is cheap, and shows a write that no mode sees, as another thread's.
        is_small_buffer = type(tensor) is Tensor and slot.is_registered and tensor.is_cpu and self.is_dense
        is_copied = tensor.layout != torch.strided or (is_small_buffer and tensor.numel() <= _SMALL)
        self.backup = tensor.detach().clone() if is_copied else None
        self.keeps_backup = self.backup is not None
        self._is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not tensor.is_quantized

    def protect(self) -> None:
        if self.backup is None:
            self.backup = self.alias.clone()

    def moved(self) -> bool:
        now, then = self.tensor, self.alias
        if not self.is_dense or (self._is_plain and now.is_cpu and now.is_set_to(then)):
            return False
        if internals.memory_of(now) != internals.memory_of(then) or now.shape != then.shape:
            return True
        return now.stride() != then.stride() or bool(now.storage_offset() != then.storage_offset())

    def has_other_values(self) -> bool:
        return self.backup is not None and not same(self.alias if self.is_dense else self.tensor, self.backup)

    def restore(self) -> None:
        tensor = self.tensor
        if self.leaf and not tensor.is_leaf:
            tensor.detach_()
        if self.moved():
            tensor.data = self.alias
        if self.backup is not None and (not self.keeps_backup or self.has_other_values()):
            overwrite(tensor.data if self.is_dense else tensor, self.backup)
        if not self.keeps_backup:
            self.backup = None
        if self.leaf and tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        if self.leaf and tensor.grad is not self.grad:
            tensor.grad = self.grad


class Snapshot:
    """Whoever writes a dense tensor in place must call `protect` first, or else `protect_all` once."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.tensors = [SavedTensor(Slot(name, owner, id(t)), t) for name, t, owner in reach.tensors]
        self._is_plain = {type(held.live) for held in reach.tensors} <= {Tensor, nn.Parameter}
        self._by_memory: dict[int, list[SavedTensor]] = {}
        for saved in self.tensors:
            self._by_memory.setdefault(internals.memory_of(saved.tensor), []).append(saved)
        self._strangers: dict[int, SavedTensor] = {}
        self._collections = [(Slot(n, o, id(live)), live, items_of(live)) for n, live, o in reach.collections]
        # No mode sees a write to an array, so it is copied now.
        self._arrays = [
            (Slot(name, owner, id(live)), live, copy.copy(live))
            for name, live, owner in reach.arrays
            if not is_array(live) or live.flags.writeable
        ]
        self._tables = [(table, entries_of(table.live)) for table in reach.tables]
        self._views = [pair for pair in self._tables if isinstance(pair[0].live, View)]
        self._dicts = [table.live for table in reach.tables if not isinstance(table.live, View)]
        self._dicts += [live for _, _, live, _ in reach.empty_tables]
        self._sizes, self._entries = _contents(self._dicts)

    @property
    def devices(self) -> set[torch.device]:
        return {saved.alias.device for saved in self.tensors}

    def protect(self, tensor: Tensor, *, made_here: bool) -> list[Slot]:
        """Call before `tensor` is written. Return the known slots that share its memory.

        Memory that the pass did not make is put back whole, whether or not the walk found it.
        """
        memory = internals.memory_of(tensor)
        known = self._by_memory.get(memory, ())
        for saved in known:
            saved.protect()
        if not made_here and memory not in self._strangers and not any(_is_whole(s.alias) for s in known):
            slot = Slot(f"a tensor of shape {list(tensor.shape)}", Owner.OUTSIDE, memory)
            self._strangers[memory] = SavedTensor(slot, _whole(tensor))
            self._strangers[memory].protect()
        return [saved.slot for saved in known]

    def protect_all(self, largest: float = math.inf) -> None:
        """Copy every tensor up to this size now, for passes whose writes nothing sees."""
        for saved in self.tensors:
            if saved.tensor.numel() <= largest:
                saved.protect()
                saved.keeps_backup = True

    def changes(self) -> dict[Slot, Write]:
        """Return what differs from the snapshot."""
        found = {}
        # A stranger on NumPy's memory is either a temporary or an array that is listed below.
        strangers = (s for s in self._strangers.values() if not internals.is_borrowed(s.tensor))
        with self._unobserved():
            changed = [s for s in chain(self.tensors, strangers) if s.moved() or s.has_other_values()]
        for saved in changed:
            found[saved.slot] = _write_of(saved.tensor, lambda t: t.detach().clone(), _overwrite)
        for slot, live, items in self._collections:
            if not _has_items(live, items):
                found[slot] = _write_of(live, items_of, refill)
        for slot, live, before in self._arrays:
            if not same(live, before):
                found[slot] = _write_of(live, copy.copy, _overwrite_array)
        for table, now, then in self._changed_tables():
            for key in _changed_keys(now, then):
                value = now.get(key, ABSENT)
                if type(value) not in ATOMS or not same(value, then.get(key, ABSENT)):
                    found[_slot_of(table, key)] = _write_of_entry(table.live, key, now)
        return found

    def touched(self) -> set[Slot]:
        """Return the slots that have changed, and the tensors that are about to."""
        tensors = chain(self.tensors, self._strangers.values())
        protected = {saved.slot for saved in tensors if saved.backup is not None and not saved.keeps_backup}
        return protected | self.changes().keys()

    def restore(self) -> None:
        for table, now, then in self._changed_tables():
            for key in _changed_keys(now, then):
                assign(table.live, key, then.get(key, ABSENT))
            if isinstance(table.live, dict) and not identical(items_of(table.live), then):
                for key, value in then.items():  # The order of a dict's keys is state too.
                    assign(table.live, key, ABSENT)
                    assign(table.live, key, value)
        for _, live, items in self._collections:
            if not _has_items(live, items):
                refill(live, items)
        for _, live, before in self._arrays:
            if not same(live, before):
                _overwrite_array(live, before)
        with self._unobserved():
            for saved in chain(self._strangers.values(), self.tensors):
                saved.restore()
        self._strangers.clear()

    def _unobserved(self) -> Any:
        """A function mode would see a dozen calls for each tensor. The switch also silences subclasses."""
        is_plain = self._is_plain and not self._strangers
        return internals.no_function_modes() if is_plain else contextlib.nullcontext()

    def python_values(self) -> tuple[list[Any], list[Any]]:
        """Return all that was saved but tensors' values: objects to compare by identity, and arrays."""
        views = (value for _, saved in self._views for value in saved.values())
        items = (item for _, _, saved in self._collections for item in saved)
        trainable = (saved.requires_grad for saved in self.tensors)
        return [*self._entries, *views, *items, *trainable], [saved for _, _, saved in self._arrays]

    def _changed_tables(self) -> list[tuple[Table, dict[Any, Any], dict[Any, Any]]]:
        """Return tables with their entries now and then. Mostly no dict has changed, which one test shows."""
        sizes, entries = _contents(self._dicts)
        suspects = self._views
        if sizes != self._sizes or not identical(entries, self._entries):
            filled: list[tuple[Table, dict[Any, Any]]] = [
                (Table(f"{at}{key}.", live, o), {}) for at, key, live, o in self.reach.empty_tables if live
            ]
            suspects = self._tables + filled
        return [
            (table, now, then)
            for table, then in suspects
            if not identical((now := entries_of(table.live)).values(), then.values())
            or not identical(now, then)
        ]


def identical(one: Any, other: Any) -> bool:
    """Tell whether two sequences hold the very same objects."""
    return len(one) == len(other) and all(map(operator.is_, one, other))


def refill(collection: Any, items: list[Any]) -> None:
    plain = plain_type(collection)
    plain.clear(collection)
    (plain.update if plain is set else plain.extend)(collection, items)


def _write_of(live: Any, read: Callable[[Any], Any], put: Callable[[Any, Any], None]) -> Write:
    value = read(live)
    return Write(value, functools.partial(put, live, value), functools.partial(_write_of, live, read, put))


def _write_of_entry(table: Any, key: Any, entries: dict[Any, Any] | None = None) -> Write:
    value = (entries_of(table) if entries is None else entries).get(key, ABSENT)
    now = functools.partial(_write_of_entry, table, key)
    return Write(value, functools.partial(assign, table, key, value), now, replaces=True)


def _slot_of(table: Table, key: Any) -> Slot:
    owner = table.owners(key) if table.owners else table.owner
    holder = table.live.holder if isinstance(table.live, View) else table.live
    return Slot(f"{table.prefix}{key}", owner, id(holder), key)


def _contents(dicts: list[Any]) -> tuple[list[int], list[Any]]:
    """Return the dicts' sizes, and all their keys and values in one list."""
    held = list(filter(len, dicts))
    values = map(dict.values, held)
    return list(map(len, dicts)), [*chain.from_iterable(held), *chain.from_iterable(values)]


def _changed_keys(now: dict[Any, Any], then: dict[Any, Any]) -> list[Any]:
    return [key for key in {**then, **now} if now.get(key, ABSENT) is not then.get(key, ABSENT)]


def _has_items(live: Any, items: list[Any]) -> bool:
    return identical(items_of(live), items) or (isinstance(live, set) and live == set(items))


def _is_whole(tensor: Tensor) -> bool:
    """Tell whether a tensor covers its storage, or is of a kind whose storage cannot be taken by itself."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        return True
    return tensor.is_nested or (
        tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()
    )


def _whole(tensor: Tensor) -> Tensor:
    if _is_whole(tensor):
        return tensor
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _overwrite_array(live: Any, values: Any) -> None:
    live[... if is_array(live) else slice(None)] = values


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (value.shape, value.dtype, value.device):
        tensor.data = value
    else:
        overwrite(tensor.data if tensor.layout == torch.strided else tensor, value)
