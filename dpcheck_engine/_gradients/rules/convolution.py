"""Convolutions of any rank, transposed or not."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from dpcheck_engine._gradients.parts import Product, chunks, worth_deferring
from dpcheck_engine._gradients.per_sample import Group, PerSample
from dpcheck_engine._gradients.rules.registry import rule
from dpcheck_engine._torch import aten


@dataclass(frozen=True)
class Patches(Product):
    """An ungrouped convolution's weight gradient. The input is unfolded a few samples at a time.

    Both tensors have the axes (samples, images of a sample, channels, *space).
    """

    grad: Tensor
    input: Tensor
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def sizes(self) -> tuple[int, int, int]:
        _, images, channels, *space = self.grad.shape
        return images * math.prod(space), channels, self.input.shape[2] * math.prod(self.kernel)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.grad, self.input

    def select(self, samples: Any) -> Patches:
        return replace(self, grad=self.grad[samples], input=self.input[samples])

    def factors(self) -> tuple[Tensor, Tensor]:
        positions, height, width = self.sizes
        padded = self.input
        if any(self.padding):
            padded = F.pad(padded, [side for each in reversed(self.padding) for side in (each, each)])
        size, images, channels = padded.shape[:3]
        by_sample, by_image, by_channel, *by_axis = padded.stride()
        within = [step * gap for step, gap in zip(by_axis, self.dilation, strict=True)]
        between = [step * gap for step, gap in zip(by_axis, self.stride, strict=True)]
        windows = padded.as_strided(
            (size, channels, *self.kernel, images, *self.grad.shape[3:]),
            (by_sample, by_channel, *within, by_image, *between),
        )
        left = self.grad.transpose(1, 2).reshape(size, height, positions)
        return left.mT, windows.reshape(size, width, positions).mT


@rule(aten.convolution.default)
def convolution(group: Group, op: Any, input: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    if isinstance(weight, PerSample) or isinstance(bias, PerSample):
        return NotImplemented
    return group.unfolded(op(group.folded(input), weight, bias, *options))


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


def _weight_gradient(group: Group, grad: Tensor, input: Tensor, weight: Tensor, geometry: list[Any]) -> Any:
    stride, padding, dilation, transposed, _, groups = geometry
    if groups == 1:
        rank = weight.ndim - 2
        steps = (tuple(each) * (rank // len(each)) for each in (stride, padding, dilation))
        # A transposed convolution's weight gradient is a plain one's, with the two sides exchanged.
        sides = (input, grad) if transposed else (grad, input)
        part = Patches(sides[0], sides[1], tuple(weight.shape[2:]), *steps)
        if group.defers and worth_deferring(*part.sizes) and weight.is_floating_point():
            group.borrow(grad, input)
            return group.defer([part], weight.shape, weight)
    return group.fresh(_as_groups(grad, input, weight, geometry))


def _as_groups(grad: Tensor, input: Tensor, weight: Tensor, geometry: list[Any]) -> Tensor:
    """Return real per-sample gradients, by making each sample a group of one wide convolution."""
    found = weight.new_empty(len(grad), *weight.shape)
    for piece in chunks(len(grad), grad[0].numel() + input[0].numel() + weight.numel(), grad.device):
        target = found[piece]
        wide = [side[piece].transpose(0, 1).flatten(1, 2) for side in (grad, input)]
        options = (*geometry[:-1], geometry[-1] * len(target), [False, True, False])
        each = aten.convolution_backward(*wide, target.flatten(0, 1), None, *options)[1]
        target.copy_(each.unflatten(0, target.shape[:2]))
    return found
