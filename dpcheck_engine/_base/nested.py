"""Tensors inside an op's arguments and results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

# Most of an op's arguments, for which `isinstance` is slow to say no.
_PLAIN = {int, float, bool, type(None)}


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
        elif type(value) is dict and value:
            found += tensors_in(*value.values())
    return found


def map_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(convert, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(convert, item) for key, item in value.items()}
    return value
