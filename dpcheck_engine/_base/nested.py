"""The walk through nested tuples, lists, mappings and dataclasses: batches, records, an op's arguments."""

import copy
import dataclasses
import sys
from collections import UserDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
# Most of an op's arguments, for which `isinstance` is slow to say no.
_LEAVES = ATOMS | {torch.dtype, torch.device, torch.layout, torch.memory_format, slice}


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def children_of(value: Any) -> dict[Any, Any] | None:
    """Return the parts of a tuple, list, mapping or dataclass, and None for anything else."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(original: Any, parts: dict[Any, Any], *, bare: bool = False) -> Any:
    """Return a container like `original` that holds `parts`. A `bare` one lacks its other attributes."""
    kind: Any = type(original)
    if isinstance(original, tuple) and hasattr(original, "_fields"):
        # A named tuple's own constructor may refuse a stand-in, so it runs only to make further attributes.
        has_more = getattr(original, "__dict__", None)
        return kind(*parts.values()) if has_more else tuple.__new__(kind, parts.values())
    if isinstance(original, (tuple, list)):
        return kind(parts.values())
    if isinstance(original, defaultdict):
        return defaultdict(original.default_factory, parts)
    if isinstance(original, Mapping) and bare:
        return kind(parts)
    if isinstance(original, Mapping) and not isinstance(original, (dict, UserDict)):
        # A shallow copy of such a mapping would share its table with the user's.
        try:
            return kind(parts)
        except TypeError:
            return parts
    # Not by its constructor: `__post_init__` has already run on these values.
    made = object.__new__(kind) if bare else copy.copy(original)
    for key, part in parts.items():
        if isinstance(original, Mapping):
            made[key] = part
        else:
            object.__setattr__(made, key, part)
    return made


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in _LEAVES:
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
        elif parts := value if type(value) is dict else children_of(value):
            found += tensors_in(*parts.values())
    return found


def map_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in _LEAVES:
        return value
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(convert, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(convert, item) for key, item in value.items()}
    if not tensors_in(value):
        return value
    return rebuild(value, map_tensors(convert, children_of(value)))


def holds_array(value: Any) -> bool:
    """Tell whether there is a tensor or a NumPy array anywhere in it."""
    if type(value) in _LEAVES:
        return False
    if isinstance(value, Tensor) or is_array(value):
        return True
    return any(map(holds_array, (children_of(value) or {}).values()))
