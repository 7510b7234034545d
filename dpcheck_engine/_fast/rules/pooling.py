"""Max pooling."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dpcheck_engine._base.internals import aten
from dpcheck_engine._fast.parts import chunks
from dpcheck_engine._fast.per_sample import Group, Lazy
from dpcheck_engine._fast.rules.registry import rule

# With fewer channels than this, a vector register stays partly empty and the copies do not pay.
_ENOUGH_CHANNELS = 16
# The input, the values and the indices, which are twice as wide, with room to spare in the cache.
_COPIES = 8


@rule(aten.max_pool2d_with_indices.default)
def max_pool(group: Group, op: Any, input: Tensor, *options: Any) -> Any:
    """A CPU vectorises this over the channels only where they are last, which repays two copies."""
    if not input.is_cpu or input.ndim != 4 or input.shape[1] < _ENOUGH_CHANNELS or not input.is_contiguous():
        return NotImplemented
    if not input.numel():
        return NotImplemented
    rows = group.rows(input)
    shape = group.size, len(input), *op(rows[0, :0], *options)[0].shape[1:]
    # The indices would be the largest tensor that the layer saves.
    narrow = torch.int16 if input.shape[2] * input.shape[3] <= 1 << 15 else torch.int64
    values, places = rows.new_empty(shape), rows.new_empty(shape, dtype=narrow)
    images, *results = (each.flatten(0, 1) for each in (rows, values, places))
    for piece in chunks(len(images), _COPIES * images[0].numel(), rows.device):
        pooled = op(images[piece].contiguous(memory_format=torch.channels_last), *options)
        for whole, each in zip(results, pooled, strict=True):
            whole[piece] = each
    like = SimpleNamespace(shape=values.shape[1:], dtype=torch.int64, device=rows.device)
    indices = group.lazily(lambda samples: places[samples].to(torch.int64, copy=True), like)
    return group.fresh(values), indices


@rule(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(group: Group, op: Any, grad: Tensor, input: Tensor, *rest: Any) -> Any:
    *options, indices = rest
    if not isinstance(indices, Lazy) or indices.is_computed or not input.is_contiguous():
        return NotImplemented
    grads, rows = group.rows(grad), group.rows(input)
    found = rows.new_empty(rows.shape)
    for piece in chunks(group.size, 2 * input.numel(), rows.device):
        own = grads[piece], rows[piece].contiguous(), indices.compute(piece), found[piece]
        own_grad, images, places, target = (each.flatten(0, 1) for each in own)
        op.overloadpacket.grad_input(own_grad, images, *options, places, grad_input=target)
    return group.fresh(found)
