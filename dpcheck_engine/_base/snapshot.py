"""A snapshot of a model that shows what a pass wrote, and undoes it.

Tensors are copied only when a pass is about to write them, so a large model costs no memory here.
"""

from __future__ import annotations

import copy
import functools
import operator
import sys
from argparse import Namespace
from array import array
from collections import ChainMap, OrderedDict, UserDict, UserList, UserString, deque
from collections.abc import Callable, Iterator, MutableMapping
from itertools import chain
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpcheck_engine._base import internals
from dpcheck_engine._core.batch import is_array
from dpcheck_engine._core.randomness import is_shared_generator

# How far to follow containers and helper objects from a module, which may point at a whole program.
_DEPTH = 4
_ATOMS = (bool, int, float, complex, str, bytes, type(None))
_ABSENT = object()
_STANDARD_HOLDERS = (SimpleNamespace, Namespace, UserDict, UserList, UserString, ChainMap)


class Write(NamedTuple):
    """A new value of a parameter, buffer or attribute."""

    value: Any
    apply: Callable[[], None]


class _Memory:
    """The values and the metadata of one tensor."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor
        self.alias = tensor.data
        self.leaf, self.requires_grad = tensor.is_leaf, tensor.requires_grad
        self.backup: Tensor | None = None
        self._is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not tensor.is_quantized

    def moved(self) -> bool:
        now, then = self.tensor, self.alias
        if now.layout != torch.strided or (self._is_plain and now.is_cpu and now.is_set_to(then)):
            return False
        if internals.memory_of(now) != internals.memory_of(then) or now.shape != then.shape:
            return True
        return now.stride() != then.stride() or bool(now.storage_offset() != then.storage_offset())

    def change(self) -> Write | None:
        if not self.moved() and (self.backup is None or same(self.alias, self.backup, exactly=True)):
            return None
        value = self.tensor.detach().clone()
        return Write(value, functools.partial(_overwrite, self.tensor, value))

    def restore(self) -> None:
        if self.leaf and not self.tensor.is_leaf:
            self.tensor.detach_()
        if self.moved():
            self.tensor.data = self.alias
        if self.backup is not None:
            self.tensor.data.copy_(self.backup)
            self.backup = None
        if self.leaf and self.tensor.requires_grad != self.requires_grad:
            self.tensor.requires_grad_(self.requires_grad)


class _ScriptAttributes(MutableMapping[str, Any]):
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.names = internals.script_attributes(module)

    def __getitem__(self, key: str) -> Any:
        return getattr(self.module, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self.module, key, value)

    def __delitem__(self, key: str) -> None:
        raise TypeError(f"the TorchScript attribute `{key}` cannot be deleted")

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class _Slots(MutableMapping[str, Any]):
    def __init__(self, holder: object) -> None:
        kind: type = type(holder)
        self.holder, self.slots = holder, _slots_of(kind)

    def __getitem__(self, key: str) -> Any:
        try:
            return self.slots[key].__get__(self.holder)
        except AttributeError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        self.slots[key].__set__(self.holder, value)

    def __delitem__(self, key: str) -> None:
        self.slots[key].__delete__(self.holder)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.slots if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class State:
    """Everything that a model holds: parameters, buffers, attributes and what they contain.

    Attributes:
        registered: The names of parameters and buffers.
        unsaved: The names of the buffers that the state dict leaves out.
        generators: The Python and NumPy generators that it holds, which `Draws` looks after.
    """

    def __init__(self, model: nn.Module, loss_fn: object) -> None:
        self.registered: set[str] = set()
        self.unsaved: set[str] = set()
        self.generators: list[Any] = []
        self._tensors: list[_Memory] = []
        self._by_memory: dict[int, list[_Memory]] = {}
        self._mappings: list[tuple[str, Any, dict[Any, Any]]] = []
        self._empty_hooks: list[tuple[str, Any, Any]] = []
        self._registries: set[int] = set()
        self._collections: list[tuple[str, Any, list[Any]]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self._seen: set[int] = set()
        modules = [(f"{name}." if name else "", module) for name, module in model.named_modules()]
        self._seen.update(id(module) for _, module in modules)
        # A criterion that is a module can carry one sample to the next just as the model can.
        if isinstance(criterion := getattr(loss_fn, "__self__", loss_fn), nn.Module):
            own = criterion.named_modules(prefix="loss_fn")
            modules += [(f"{name}.", module) for name, module in own if id(module) not in self._seen]
            self._seen.update(id(module) for _, module in modules)
        # Parameters and buffers come first, so that they are known by their own names.
        for prefix, module in modules:
            self._add_registries(prefix, module)
        for prefix, module in modules:
            self._add_attributes(prefix, module, _DEPTH)
        self._live = [live for _, live, _ in self._mappings] + [live for _, _, live in self._empty_hooks]
        self._sizes, self._entries = _contents(self._live)

    @property
    def devices(self) -> set[torch.device]:
        return {memory.alias.device for memory in self._tensors}

    def protect(self, tensor: Tensor) -> list[str]:
        """Call before `tensor` is written. Return the names of the state that shares its memory."""
        memories = self._by_memory.get(internals.memory_of(tensor), ())
        for memory in memories:
            if memory.backup is None:
                memory.backup = memory.alias.clone()
        return [memory.name for memory in memories]

    def changes(self) -> dict[str, Write]:
        """Return what differs from the snapshot, by name."""
        found = {memory.name: write for memory in self._tensors if (write := memory.change())}
        for name, live, items in self._collections:
            if not _identical(live, items):
                found[name] = Write(list(live), functools.partial(_refill, live, list(live)))
        for name, live, before in self._arrays:
            if not same(live, before):
                found[name] = Write(
                    copy.copy(live), functools.partial(_overwrite_array, live, copy.copy(live))
                )
        for prefix, live, saved in self._suspects():
            for key in _changed_keys(live, saved):
                name, value = f"{prefix}{key}", live.get(key, _ABSENT)
                found[name] = Write(value, functools.partial(_assign, live, key, value))
                if id(live) in self._registries:
                    self.registered.add(name)
        return found

    def replaced(self) -> dict[str, Tensor]:
        """Return the tensors whose `.data` was assigned, by name."""
        return {memory.name: memory.tensor for memory in self._tensors if memory.moved()}

    def restore(self) -> None:
        for _, live, saved in self._suspects():
            for key in _changed_keys(live, saved):
                _assign(live, key, saved.get(key, _ABSENT))
        for _, live, items in self._collections:
            if not _identical(live, items):
                _refill(live, items)
        for _, live, before in self._arrays:
            _overwrite_array(live, before)
        for memory in self._tensors:
            memory.restore()

    def _suspects(self) -> list[tuple[str, Any, dict[Any, Any]]]:
        """Return the mappings that may have changed. Mostly none has, which one comparison shows."""
        sizes, entries = _contents(self._live)
        if sizes == self._sizes and _identical(entries, self._entries):
            return []
        return self._mappings + [(f"{at}{key}.", live, {}) for at, key, live in self._empty_hooks if live]

    def _add_registries(self, prefix: str, module: nn.Module) -> None:
        parameters, buffers, children, unsaved = internals.registries(module)
        self.registered.update(map(prefix.__add__, (*parameters.keys(), *buffers.keys())))
        self.unsaved.update(map(prefix.__add__, unsaved))
        if isinstance(module, torch.jit.ScriptModule):
            self._add_mapping(prefix, _ScriptAttributes(module), 1)
            return
        self._registries.update((id(parameters), id(buffers)))
        for registry in (parameters, buffers, children):
            self._add_mapping(prefix, registry, 1)

    def _add_mapping(self, prefix: str, mapping: Any, depth: int) -> None:
        self._seen.add(id(mapping))
        saved = dict(mapping)
        self._mappings.append((prefix, mapping, saved))
        for key, value in saved.items():
            if type(value) is OrderedDict and not value and "hook" in str(key):
                # Every module has a dozen of these, so they are spared the general search.
                self._empty_hooks.append((prefix, key, value))
            elif not isinstance(value, _ATOMS) and id(value) not in self._seen:
                self._add(f"{prefix}{key}", value, depth - 1)

    def _add_attributes(self, prefix: str, holder: object, depth: int) -> None:
        for mapping in _attributes(holder):
            self._add_mapping(prefix, mapping, depth)

    def _add(self, name: str, value: Any, depth: int) -> None:
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if not nn.parameter.is_lazy(value):
                self._tensors.append(_Memory(name, value))
                self._by_memory.setdefault(internals.memory_of(value), []).append(self._tensors[-1])
                self._add_mapping(f"{name}.", vars(value), _DEPTH if name in self.registered else depth)
        elif is_array(value):
            # No mode sees a write to an array, so it is copied now. One that maps a file is left alone.
            if value.flags.writeable and not hasattr(value, "filename"):
                self._arrays.append((name, value, value.copy()))
        elif is_shared_generator(value):
            self.generators.append(value)
        elif depth <= 0:
            return
        elif isinstance(value, dict):
            self._add_mapping(f"{name}.", value, depth)
            self._add_attributes(f"{name}.", value, depth)
        elif isinstance(value, (bytearray, array)):
            self._arrays.append((name, value, value[:]))
        elif isinstance(value, (list, tuple, set, deque)):
            self._add_attributes(f"{name}.", value, depth)
            if not isinstance(value, tuple):
                self._collections.append((name, value, list(value)))
            for index, item in enumerate(value):
                if not isinstance(item, _ATOMS) and id(item) not in self._seen:
                    self._add(f"{name}.{index}", item, depth - 1)
        elif isinstance(value, nn.Module):
            self._add_registries(f"{name}.", value)
            self._add_attributes(f"{name}.", value, _DEPTH)
            for key, child in value.named_children():
                self._add(f"{name}.{key}", child, depth)
        else:
            # These keep their entries one level down, in `data` or `maps`.
            self._add_attributes(f"{name}.", value, depth + isinstance(value, (UserDict, UserList, ChainMap)))


def tensors_held(value: Any, depth: int = _DEPTH) -> list[Tensor]:
    """Return the tensors in a written value."""
    if isinstance(value, Tensor):
        return [value]
    items = _items(value) if depth else None
    return [tensor for item in items or () for tensor in tensors_held(item, depth - 1)]


def same(a: Any, b: Any, *, exactly: bool = False, depth: int = _DEPTH) -> bool:
    """Tell whether two written values are equal: to rounding unless `exactly`, and NaN equals NaN."""
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        slack = 0.0 if exactly or not a.is_floating_point() else 8 * torch.finfo(a.dtype).eps
        return torch.allclose(a.to_dense(), b.to_dense(), rtol=slack, atol=0.0, equal_nan=True)
    if type(a) is not type(b):
        return False
    if isinstance(a, _ATOMS):
        return repr(a) == repr(b)
    if hasattr(a, "tobytes"):
        return a.tobytes() == b.tobytes()
    left, right = _items(a), _items(b)
    if left is None or right is None:
        return (a == b) is True
    if len(left) != len(right) or not depth:
        return False
    return all(same(x, y, depth=depth - 1) for x, y in zip(left, right, strict=True))


def _items(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, (list, tuple, set, deque)):
        return list(value)
    mappings = _attributes(value)
    return [item for held in mappings for item in (*held.keys(), *held.values())] if mappings else None


def _attributes(value: Any) -> list[Any]:
    """Return an object's attributes as live mappings. Loggers, locks and the like must not be rolled back."""
    kind: type = type(value)
    package = str(kind.__module__).partition(".")[0]
    if isinstance(value, type) or (package in sys.stdlib_module_names and kind not in _STANDARD_HOLDERS):
        return []
    own = getattr(value, "__dict__", None)
    return [*([own] if isinstance(own, dict) else ()), *([_Slots(value)] if _slots_of(kind) else ())]


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> dict[str, Any]:
    members = (
        item for base in kind.__mro__[::-1] if "__slots__" in vars(base) for item in vars(base).items()
    )
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def _contents(mappings: list[Any]) -> tuple[list[int], list[Any]]:
    """Return the mappings' sizes, and all their keys and values in one list."""
    held = list(filter(len, mappings))
    values = map(operator.methodcaller("values"), held)
    return list(map(len, mappings)), [*chain.from_iterable(held), *chain.from_iterable(values)]


def _identical(live: Any, saved: Any) -> bool:
    return len(live) == len(saved) and all(map(operator.is_, live, saved))


def _changed_keys(live: Any, saved: dict[Any, Any]) -> list[Any]:
    if not live and not saved:
        return []
    if _identical(live.values(), saved.values()) and _identical(live, saved):
        return []
    pairs = ((key, live.get(key, _ABSENT), saved.get(key, _ABSENT)) for key in {**saved, **live})
    return [key for key, now, then in pairs if not (same(now, then) if type(now) in _ATOMS else now is then)]


def _assign(mapping: Any, key: Any, value: Any) -> None:
    if value is _ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _overwrite_array(live: Any, values: Any) -> None:
    live[... if is_array(live) else slice(None)] = values


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) == (value.shape, value.dtype, value.device):
        tensor.data.copy_(value)
    else:
        tensor.data = value
