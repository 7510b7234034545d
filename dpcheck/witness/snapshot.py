"""Everything mutable that a model and its loss can reach, saved so that it can be put back.

The model is run in place and restored, not copied: a loss often reaches the model through a closure or a
global, and on a copy its regulariser would go unseen.
"""

from __future__ import annotations

import collections
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck.torch_internals import MODULE_TABLES
from dpcheck.tracing.sources import author_of

# Longer containers are vocabularies and data sets: they are restored, but not searched.
_LONGEST_SEARCHED = 10_000
_SCALARS = (bool, int, float, complex, str, bytes, type(None))


@dataclass(frozen=True)
class _Globals:
    """The globals that one function names."""

    table: dict[str, Any]
    names: tuple[str, ...]


def _is_array(value: object) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "dtype")


def _written_by_user(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return (
        kind.__module__ == "__main__"
        or kind is types.SimpleNamespace
        or (author_of(file) == "user" if file else kind.__module__ not in sys.modules)
    )


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*nested)


def _parts(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    def inside(name: object) -> str:
        return f"{path}.{name}" if path else str(name)

    if isinstance(value, dict | list | tuple | collections.deque):
        if len(value) <= _LONGEST_SEARCHED:
            # Keys may be data, so they are numbered, not shown.
            items = value.values() if isinstance(value, dict) else value
            yield from ((f"{path}[{number}]", item) for number, item in enumerate(items))
    elif isinstance(value, types.MethodType):
        yield from ((path, value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((path, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, types.FunctionType):
        yield path, getattr(value, "__wrapped__", None)
        if author_of(value.__code__.co_filename) == "user":
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            yield path, _Globals(value.__globals__, tuple(sorted(_names_in(value.__code__))))
            yield f"{value.__name__}.__defaults__", value.__defaults__
    elif isinstance(value, _Globals):
        yield from ((name, value.table[name]) for name in value.names if name in value.table)
    elif isinstance(value, types.CellType):
        yield from ((path, content) for content in _contents(value))
    elif isinstance(value, type):
        if _written_by_user(value):
            members = vars(value).items()
            yield from ((f"{value.__name__}.{name}", m) for name, m in members if not name.startswith("__"))
            yield from ((path, part) for part in (vars(value).get("__call__"), *value.__bases__))
    elif _has_attributes(value):
        if isinstance(value, nn.Module):
            for table in MODULE_TABLES:
                yield from ((inside(name), part) for name, part in getattr(value, table).items())
        yield from ((inside(name), part) for name, part in vars(value).items())
        yield path, type(value)


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _has_attributes(value: object) -> bool:
    if isinstance(value, Tensor | type) or inspect.isroutine(value) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, nn.Module) or _written_by_user(type(value))


def reachable(model: nn.Module, loss_fn: object) -> Iterator[tuple[str, Any]]:
    """Yield each reachable object once, with a name. Scalars come once for each place that holds them."""
    seen: dict[int, Any] = {}
    for root in (("", model), ("loss_fn", loss_fn)):
        queue = collections.deque([root])
        while queue:
            path, value = queue.popleft()
            if isinstance(value, _SCALARS):
                yield path, value
            elif id(value) not in seen:
                seen[id(value)] = value
                yield path, value
                # A module's tables were listed under their entries' own names.
                if not path.endswith(MODULE_TABLES):
                    queue.extend(_parts(value, path))


def values_in(model: nn.Module, loss_fn: object) -> dict[str, Any]:
    """Return the tensors, arrays and scalars that outlive a pass, by name."""
    found = reachable(model, loss_fn)
    return {
        path: frozenset(value) if isinstance(value, set) else value
        for path, value in found
        if value is not None and (isinstance(value, (Tensor, set, *_SCALARS)) or _is_array(value))
    }


def same_value(one: Any, other: Any) -> bool:
    if _is_array(one) and _is_array(other):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is type(other) and (one == other or (one != one and other != other))
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    if one.is_meta:
        return True
    if one.layout is not torch.strided:
        return same_value(one.to_dense(), other.to_dense())
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def copy_of(value: Any) -> Any:
    return (
        value.detach().clone() if isinstance(value, Tensor) else value.copy() if _is_array(value) else value
    )


class Snapshot:
    def __init__(self, model: nn.Module, loss_fn: object) -> None:
        self._undo: list[Callable[[], None]] = []
        self.tensors: list[Tensor] = []
        self.copies: dict[int, Tensor] = {}
        for _, value in reachable(model, loss_fn):
            self._save(value)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _save(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._save_tensor(value)
        elif isinstance(value, dict):
            self._undo.append(functools.partial(_refill_dict, value, dict(value)))
        elif isinstance(value, list | set | collections.deque):
            self._undo.append(functools.partial(_refill, value, list(value)))
        elif isinstance(value, _Globals):
            saved = {name: value.table[name] for name in value.names if name in value.table}
            self._undo.append(functools.partial(value.table.update, saved))
        elif isinstance(value, types.CellType):
            self._undo += [functools.partial(setattr, value, "cell_contents", c) for c in _contents(value)]
        elif isinstance(value, type) and _written_by_user(value):
            self._undo.append(functools.partial(_restore_class, value, dict(vars(value))))
        elif isinstance(value, torch.Generator):
            self._undo.append(functools.partial(_reseed, value, value.get_state()))
        elif _is_array(value) and value.ndim and value.flags.writeable:
            self._undo.append(functools.partial(value.__setitem__, ..., value.copy()))
        elif _has_attributes(value):
            self._save(vars(value))

    def _save_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            return
        if not tensor.is_leaf or tensor.is_inference() or tensor.layout is not torch.strided:
            return
        data, content = tensor.data, tensor.detach().clone()
        gradient, trainable, attributes = tensor.grad, tensor.requires_grad, dict(vars(tensor))
        self.tensors.append(tensor)
        self.copies[id(tensor)] = content

        def undo() -> None:
            tensor.grad = None
            tensor.data = data
            if not same_value(data, content):
                data.copy_(content)
            if tensor.grad_fn is not None:
                tensor.detach_()
            tensor.requires_grad_(trainable).grad = gradient
            _refill_dict(vars(tensor), attributes)

        self._undo.append(undo)


def _restore_class(kind: type, saved: dict[str, Any]) -> None:
    for name, value in list(vars(kind).items()):
        if name.startswith("__") or (name in saved and saved[name] is value):
            continue
        setattr(kind, name, saved[name]) if name in saved else delattr(kind, name)


def _reseed(generator: torch.Generator, state: Tensor) -> None:
    generator.set_state(state)


def _refill_dict(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if list(table) != list(saved) or any(table[key] is not value for key, value in saved.items()):
        table.clear()
        for key, value in saved.items():
            table[key] = value


def _refill(container: Any, saved: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(saved)
