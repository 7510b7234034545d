"""The log-softmax, whose tensors are the largest of a model with a large vocabulary."""

from typing import Any

import torch
from torch import Tensor

from dpcheck_engine._base import fast_internals
from dpcheck_engine._base.internals import aten
from dpcheck_engine._fast.parts import ALL, chunks
from dpcheck_engine._fast.per_sample import Group, Lazy
from dpcheck_engine._fast.rules.registry import rule

# A piece that stays in the cache is also one whose memory the allocator keeps for the next.
_SMALL_PIECES = 4


@rule(aten._log_softmax.default)
def log_softmax(group: Group, op: Any, input: Tensor, dim: int, half_to_float: bool) -> Any:
    if not _is_last(dim, input):
        return NotImplemented
    result = group.fresh(op(group.rows(input), -1, half_to_float))
    if group.in_cross_entropy:
        group.unshared.add(result.rows.untyped_storage())
    return result


@rule(aten._log_softmax_backward_data.default)
def log_softmax_backward(
    group: Group, op: Any, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype
) -> Any:
    """Write over an operand, which is safe since a CPU's kernel sums a row before it writes."""
    rows = group.rows(output)
    is_last_read = rows.untyped_storage() in group.unshared and not fast_internals.keeps_graph()
    # A gradient that is differentiated again has saved them too.
    group.unshared.discard(rows.untyped_storage())
    if not isinstance(grad, Lazy) or not grad.is_cpu or not _is_last(dim, grad):
        return NotImplemented
    if grad.is_computed or not grad.dtype == output.dtype == dtype:
        return NotImplemented
    write = aten._log_softmax_backward_data.out
    if not (is_last_read and group.defers):
        own = grad.compute(ALL)
        return group.fresh(write(own, rows, -1, dtype, out=own))
    for piece in chunks(group.size, _SMALL_PIECES * output.numel(), rows.device):
        write(grad.compute(piece), rows[piece], -1, dtype, out=rows[piece])
    return group.fresh(rows)


def _is_last(dim: int, tensor: Tensor) -> bool:
    return tensor.ndim > 0 and dim in (-1, tensor.ndim - 1)
