"""Convolutions of any rank, transposed or not."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from dpcheck_engine._base.internals import aten
from dpcheck_engine._fast.parts import CHUNK, Dense, chunks, worth_deferring
from dpcheck_engine._fast.patches import Patches, margins
from dpcheck_engine._fast.per_sample import Group, PerSample
from dpcheck_engine._fast.products import mkl_wastes_vectors
from dpcheck_engine._fast.rules.registry import rule

# Below this, a grouped convolution's cost for each group outweighs that of unfolding.
_FEW_POSITIONS = 16
# Kernels for weight gradients vectorise over the input's channels, and waste their width on this few.
_FEW_CHANNELS = 4
# oneDNN's direct kernel for AVX2 takes a wider filter than this with a stride or with padding, not both.
_WIDEST_FILTER = 7


@rule(aten.convolution.default)
def convolution(group: Group, op: Any, input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    if isinstance(weight, PerSample) or isinstance(bias, PerSample):
        return NotImplemented
    images, (stride, padding, dilation, transposed, *rest) = group.folded(input), options
    wide = weight.shape[-1] > _WIDEST_FILTER and max(stride) > 1 and min(padding) > 0
    if wide and images.is_cpu and not transposed:
        images, padding = F.pad(images, margins(_by_axis(padding, weight))), [0]
    return group.unfolded(op(images, weight, bias, stride, padding, dilation, transposed, *rest))


@rule(aten.convolution_backward.default)
def convolution_backward(
    group: Group, op: Any, grad: Tensor, input: Tensor, weight: Tensor, bias_shape: Any, *options: Any
) -> Any:
    *geometry, wanted = options
    if isinstance(weight, PerSample):
        return NotImplemented
    found: list[Any] = [None, None, None]
    if wanted[0]:
        folded = op(group.folded(grad), group.folded(input), weight, None, *geometry, [True, False, False])
        found[0] = group.unfolded(folded[0])
    if wanted[1]:
        found[1] = _weight_gradient(group, group.rows(grad), group.rows(input), weight, geometry)
    if wanted[2]:
        found[2] = group.fresh(group.rows(grad).sum((1, *range(3, grad.ndim + 1))))
    return tuple(found)


def _by_axis(option: list[int], weight: Tensor) -> tuple[int, ...]:
    return tuple(option) * ((weight.ndim - 2) // len(option))


def _weight_gradient(group: Group, grad: Tensor, input: Tensor, weight: Tensor, geometry: list[Any]) -> Any:
    stride, padding, dilation, transposed, _, groups = geometry
    if groups == 1:
        steps = (_by_axis(each, weight) for each in (stride, padding, dilation))
        # A transposed convolution's weight gradient is a plain one's, with the two sides exchanged.
        sides = (input, grad) if transposed else (grad, input)
        part = Patches(sides[0], sides[1], tuple(weight.shape[2:]), *steps)
        if group.defers and weight.is_floating_point() and worth_deferring(*part.sizes):
            group.borrow(grad, input)
            return group.defer([part], weight.shape, weight)
        if _worth_unfolding(part):
            return _in_any_layout(group, part.dense(), weight)
    return _in_any_layout(group, _as_groups(grad, input, weight, geometry), weight)


def _in_any_layout(group: Group, rows: Tensor, weight: Tensor) -> PerSample:
    """A parameter's gradient is seldom read by another op, so it is put in the kernel's order only then."""
    if group.defers and weight.is_leaf and weight.requires_grad:
        return group.defer([Dense(rows)], weight.shape, weight)
    return group.fresh(rows)


def _worth_unfolding(part: Patches) -> bool:
    """A CPU multiplies matrices faster than it runs a grouped convolution, while they fit its cache."""
    positions, _, width = part.sizes
    if positions < _FEW_POSITIONS:
        return True
    if not part.grad.is_cpu or positions * width > CHUNK:
        return False
    # A grouped convolution's cost for each group is spread over the positions.
    return part.input.shape[2] <= _FEW_CHANNELS or (positions < width and not mkl_wastes_vectors())


def _as_groups(grad: Tensor, input: Tensor, weight: Tensor, geometry: list[Any]) -> Tensor:
    """Return real per-sample gradients, by making each sample a group of one wide convolution."""
    # One call for all spares a copy of its result, and is worth temporaries of twice the usual size.
    pieces = chunks(len(grad), (grad[0].numel() + input[0].numel() + weight.numel()) // 2, grad.device)
    if len(pieces) == 1:
        return _wide_gradient(grad, input, weight, geometry)
    found = weight.new_empty(len(grad), *weight.shape)
    for piece in pieces:
        found[piece] = _wide_gradient(grad[piece], input[piece], weight, geometry)
    return found


def _wide_gradient(grad: Tensor, input: Tensor, weight: Tensor, geometry: list[Any]) -> Tensor:
    wide = [side.transpose(0, 1).flatten(1, 2) for side in (grad, input)]
    # Only this tensor's shape is read.
    like = weight.new_empty(len(grad) * len(weight), *weight.shape[1:])
    options = (*geometry[:-1], geometry[-1] * len(grad), [False, True, False])
    return aten.convolution_backward(*wide, like, None, *options)[1].unflatten(0, (len(grad), -1))
