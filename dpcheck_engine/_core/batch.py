"""A batch as a list of fields, each with one entry for each sample.

Whether a list is a field or a group of fields never depends on its length: neighbouring batches
must be read in the same way.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Builder = Callable[[Iterator[Any]], Any]


class Field(NamedTuple):
    name: str
    value: Any


class Batch:
    """The user's batch, taken apart so that it can be put together around other values."""

    def __init__(self, batch: Any) -> None:
        self.fields: list[Field] = []
        self._nodes: list[tuple[str, type]] = []
        self._builder = self._take_apart(batch, "batch")
        if not self.fields:
            raise ValueError("batch holds no tensor or list, so it has no samples")
        first = self.fields[0]
        self.size = len(first.value)
        for name, value in self.fields:
            if len(value) != self.size:
                raise ValueError(
                    f"`{name}` has leading size {len(value)}, but `{first.name}` has {self.size}: "
                    "every field needs one entry for each sample along its first axis"
                )

    @property
    def outline(self) -> object:
        """All that a loss can learn of one sample without reading values. None if a field is no tensor."""
        values = [value for _, value in self.fields]
        if not all(isinstance(value, Tensor) for value in values):
            return None
        return self._nodes, [(t.shape[1:], t.dtype, t.device, t.requires_grad) for t in values]

    def build(self, values: Iterable[Any]) -> Any:
        """Return a batch of the user's own types, with one value for each of `fields`."""
        return self._builder(iter(values))

    def sample(self, index: int) -> list[Any]:
        """Return each field as a batch of one."""
        return [_own_copy(value[index : index + 1]) for _, value in self.fields]

    def _take_apart(self, node: Any, name: str) -> Builder:
        self._nodes.append((name, type(node)))
        if node is None:
            return lambda values: None
        if _is_field(node, name):
            self.fields.append(Field(name, node))
            return next
        kind = type(node)
        if dataclasses.is_dataclass(node) and not isinstance(node, Mapping):
            keys = [field.name for field in dataclasses.fields(node)]
            parts = [self._take_apart(getattr(node, key), f"{name}.{key}") for key in keys]
            return lambda values: _dataclass(kind, keys, [part(values) for part in parts])
        if isinstance(node, Mapping):
            entries = {key: self._take_apart(item, f"{name}[{key!r}]") for key, item in node.items()}
            make = _mapping_maker(node, name)
            return lambda values: make({key: part(values) for key, part in entries.items()})
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            parts = [self._take_apart(getattr(node, key), f"{name}.{key}") for key in node._fields]
            return lambda values: kind(*[part(values) for part in parts])
        if isinstance(node, (list, tuple)):
            parts = [self._take_apart(item, f"{name}[{i}]") for i, item in enumerate(node)]
            return lambda values: kind([part(values) for part in parts])
        raise TypeError(
            f"`{name}` is of type {kind.__name__}, which cannot be split into samples. Give a tensor or "
            "a list with one entry for each sample, or let loss_fn close over it if it is a constant."
        )


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _is_field(node: Any, name: str) -> bool:
    if isinstance(node, PackedSequence):
        raise TypeError(f"`{name}` is a PackedSequence, which interleaves samples: pack it in the model")
    if isinstance(node, Tensor) and (node.layout != torch.strided or node.is_nested):
        raise TypeError(f"`{name}` is a sparse or nested tensor: only dense ones can be split into samples")
    if isinstance(node, Tensor) or is_array(node):
        if node.ndim == 0:
            raise ValueError(
                f"`{name}` has no axes, so it cannot be split into samples. "
                "Let loss_fn close over it if it is a constant."
            )
        return True
    if type(node) not in (list, tuple) or _holds_array(node):
        return False
    if isinstance(node, tuple):
        return not any(isinstance(item, (list, tuple, Mapping)) for item in node)
    if name == "batch" and any(isinstance(item, (list, tuple)) for item in node):
        raise TypeError("`batch` is a list of lists, which could be samples or fields: give a dict of fields")
    return True


def _holds_array(node: Any) -> bool:
    if isinstance(node, Mapping):
        return any(map(_holds_array, node.values()))
    if isinstance(node, (list, tuple)):
        return any(map(_holds_array, node))
    if dataclasses.is_dataclass(node):
        return any(_holds_array(getattr(node, field.name)) for field in dataclasses.fields(node))
    return isinstance(node, Tensor) or is_array(node)


def _own_copy(value: Any) -> Any:
    # A view would let the loss write into the user's batch, and reach other samples through its base.
    if isinstance(value, Tensor):
        copy = value.detach().clone(memory_format=torch.contiguous_format)
        return copy.requires_grad_(value.requires_grad)
    return value.copy() if is_array(value) else value


def _dataclass(kind: type, keys: list[str], values: list[Any]) -> Any:
    # `__post_init__` has already run on these values, and must not change them again.
    made: Any = object.__new__(kind)
    for key, value in zip(keys, values, strict=True):
        object.__setattr__(made, key, value)
    return made


def _mapping_maker(node: Mapping[Any, Any], name: str) -> Callable[[dict[Any, Any]], Any]:
    # The constructor is used because a copy would carry along attributes that describe every record.
    if isinstance(node, defaultdict):
        factory = node.default_factory
        return lambda entries: defaultdict(factory, entries)
    kind: Any = type(node)
    try:
        kind(dict(node))
    except TypeError as error:
        raise TypeError(f"`{name}` is a {kind.__name__}, which cannot be made from a dict: {error}") from None
    return kind
