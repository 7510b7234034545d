"""The ops between a layer's weight gradient and its parameter, which need not write it out."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dpcheck_engine._base.internals import aten
from dpcheck_engine._fast.parts import Dense, Outer, Part
from dpcheck_engine._fast.per_sample import Deferred, Group, Lazy, PerSample
from dpcheck_engine._fast.rules.registry import rule


@rule(aten.detach.default, aten.alias.default)
def alias(group: Group, op: Any, tensor: Tensor) -> Any:
    if isinstance(tensor, Lazy) and not tensor.is_computed:
        return tensor.alias()  # Autograd saves an op's own results in this way.
    if not isinstance(tensor, Deferred):
        return NotImplemented
    if _is_dense(tensor) and not tensor.is_computed:
        return tensor.writable()  # Autograd keeps this as `.grad`, and adds a later use's gradient in place.
    return group.defer(tensor.parts, tensor.shape, tensor, tensor.common)


@rule(aten.t.default, aten.transpose.int, aten.permute.default)
def transpose(group: Group, op: Any, tensor: Tensor, *dims: Any) -> Any:
    if not isinstance(tensor, Deferred) or tensor.ndim != 2:
        return NotImplemented
    if dims and op(torch.empty(0, 1), *dims).shape == (0, 1):
        return alias(group, op, tensor)
    parts: list[Part] = [Outer(part.right, part.left) for part in tensor.parts if isinstance(part, Outer)]
    if len(parts) != len(tensor.parts):
        return NotImplemented
    return group.defer(parts, tensor.shape[::-1], tensor, None if tensor.common is None else tensor.common.T)


@rule(aten._to_copy.default)
def cast(group: Group, op: Any, tensor: Tensor, **options: Any) -> Any:
    """Autocast's way back to a parameter's own dtype."""
    dtype = options.get("dtype") or tensor.dtype
    moves = (options.get("device") or tensor.device) != tensor.device
    if not isinstance(tensor, Deferred) or moves or not dtype.is_floating_point:
        return NotImplemented
    if torch.promote_types(tensor.dtype, dtype) != dtype:
        return NotImplemented
    common = None if tensor.common is None else tensor.common.to(dtype)
    return group.defer(tensor.parts, tensor.shape, SimpleNamespace(dtype=dtype, device=tensor.device), common)


@rule(aten.add.Tensor)
def add(group: Group, op: Any, a: Any, b: Any, alpha: Any = 1) -> Any:
    """Autograd's sum over a parameter's uses. The data-free share stays apart, to cancel the penalty."""
    if not group.defers or alpha != 1 or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return NotImplemented
    if _is_dense(a) and _is_dense(b):
        return NotImplemented
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return NotImplemented
    parts: list[Part] = []
    common = None
    for term in (a, b):
        shared: Tensor | None = term
        if isinstance(term, Deferred):
            group.borrow(*(tensor for part in term.parts for tensor in part.tensors()))
            parts += term.parts
            shared = term.common
        elif isinstance(term, PerSample):
            group.borrow(term.rows)
            parts.append(Dense(term.rows))
            shared = None
        elif term.layout != torch.strided:
            return NotImplemented
        else:
            group.borrow(term)
        if shared is not None:
            common = shared if common is None else common + shared
    return group.defer(parts, a.shape, a, common)


def _is_dense(tensor: Tensor) -> bool:
    """Tell whether every sample has real values, of which a sum takes less memory than its terms."""
    if isinstance(tensor, Deferred):
        return tensor.common is None and all(isinstance(part, Dense) for part in tensor.parts)
    return isinstance(tensor, PerSample)
