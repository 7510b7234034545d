"""Convolutions of any rank, transposed or not."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from dpcheck_engine._gradients.norms import full_precision
from dpcheck_engine._gradients.parts import Product, chunks, worth_deferring
from dpcheck_engine._gradients.per_sample import Group, PerSample
from dpcheck_engine._gradients.rules.registry import rule
from dpcheck_engine._torch import aten

# Below this, a grouped convolution's cost for each group outweighs that of unfolding.
_FEW_POSITIONS = 16
# Kernels for weight gradients vectorise over the input's channels, and waste their width on this few.
_FEW_CHANNELS = 4
# Those kernels pad a group's channels to a whole vector.
_PADDED_CHANNELS = 32
_SMALL_IMAGE = 64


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
        windows = self._windows(F.pad(self.input, self._margins()))
        return self._left(), windows.reshape(len(windows), *self.sizes[::2])

    def gram_factors(self) -> tuple[Tensor, Tensor]:
        # With channels last, the copy moves long runs even where the image is only a few pixels wide.
        padded = F.pad(self.input.movedim(2, -1), [0, 0, *self._margins()]).contiguous()
        windows = self._windows(padded.movedim(-1, 2)).movedim(-1 - len(self.kernel), -1)
        return self._left(), windows.reshape(len(windows), *self.sizes[::2])

    def dense(self) -> Tensor:
        found = self.multiplied_out(Patches.gram_factors)
        return found.unflatten(2, (*self.kernel, -1)).movedim(-1, 2)

    def grams(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """Two windows' product is a sum of products of pixels, which overlapping windows share."""
        positions, space = self.sizes[0], self.input.shape[3:]
        if self.input.shape[1] > 1 or 2 * math.prod(space) ** 2 > positions**2 * math.prod(self.kernel):
            return None
        left, pixels = self._left().to(dtype), self.input[:, 0].flatten(2).to(dtype)
        pairs = F.pad((pixels.mT @ pixels).view(-1, *space, *space), self._margins() * 2)
        windows = pairs.new_zeros(len(pairs), *self.grad.shape[3:], *self.grad.shape[3:])
        for offset in itertools.product(*map(range, self.kernel)):
            axes = zip(offset, self.dilation, self.stride, self.grad.shape[3:], strict=True)
            picked = [slice(k * gap, k * gap + step * (size - 1) + 1, step) for k, gap, step, size in axes]
            windows += pairs[(slice(None), *picked, *picked)]
        return left @ left.mT, windows.view(-1, positions, positions)

    def samples_in_turn(self, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]] | None:
        positions, height, width = self.sizes
        if worth_deferring(2 * positions, height, width) or not self._has_exact_kernel():
            return None

        def measure(part: Patches) -> tuple[Tensor, Tensor]:
            grad, input = part.grad.to(dtype), part.input.to(dtype)
            like = grad.new_empty(height, input.shape[2], *self.kernel)
            lengths = vector_norm(grad.flatten(1), dim=1) * vector_norm(input.flatten(1), dim=1)
            # Each input value lies in at most this many windows.
            overlap = math.prod(self.kernel)
            return _wide_gradient(grad, input, like, self._geometry()), lengths * math.sqrt(overlap)

        return (
            measure(self.select(piece))
            for piece in chunks(len(self.grad), 4 * height * width, self.grad.device)
        )

    def _geometry(self) -> list[Any]:
        return [self.stride, self.padding, self.dilation, False, [0] * len(self.kernel), 1]

    def _has_exact_kernel(self) -> bool:
        # An accelerator's convolutions round to TF32 by default, which could pass the bound.
        exact = self.grad.is_cpu and full_precision(torch.backends.mkldnn, "conv")
        # A transposed convolution's output padding can leave room for windows that it does not have.
        return exact and self._room() == self.grad.shape[3:]

    def as_correlation(self) -> Tensor:
        """Return the real gradients of single images, by sliding each output gradient over its input."""
        images, filters = self.input[:, 0].transpose(0, 1), self.grad.flatten(0, 2).unsqueeze(1)
        rank, count = len(self.kernel), len(self.grad)
        geometry = self.dilation, self.padding, self.stride, False, [0] * rank, count
        found = aten.convolution(images, filters, None, *geometry)
        found = found[(..., *map(slice, self.kernel))]
        return found.unflatten(1, (count, -1)).movedim(0, 2).contiguous()

    def add_weighted(self, weights: Tensor, total: Tensor, *, overwrite: bool) -> None:
        if not self._has_exact_kernel():
            super().add_weighted(weights, total, overwrite=overwrite)
            return
        grad = self.grad * weights.view(-1, *[1] * (self.grad.ndim - 1))
        sides = grad.flatten(0, 1), self.input.flatten(0, 1).to(grad.dtype)
        found = aten.convolution_backward(*sides, total, None, *self._geometry(), [False, True, False])[1]
        (total.copy_ if overwrite else total.add_)(found)

    def _room(self) -> tuple[int, ...]:
        axes = zip(self.input.shape[3:], self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((size + 2 * pad - gap * (k - 1) - 1) // step + 1 for size, k, step, pad, gap in axes)

    def _left(self) -> Tensor:
        return self.grad.transpose(1, 2).flatten(2).mT

    def _margins(self) -> list[int]:
        return [margin for each in reversed(self.padding) for margin in (each, each)]

    def _windows(self, padded: Tensor) -> Tensor:
        """Return a view with the axes (samples, images, *positions, channels, *kernel)."""
        by_sample, by_image, by_channel, *by_axis = padded.stride()
        within = [step * gap for step, gap in zip(by_axis, self.dilation, strict=True)]
        between = [step * gap for step, gap in zip(by_axis, self.stride, strict=True)]
        return padded.as_strided(
            (*padded.shape[:2], *self.grad.shape[3:], padded.shape[2], *self.kernel),
            (by_sample, by_image, *between, by_channel, *within),
        )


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
        positions, height, width = part.sizes
        # Positions count twice, since Gram matrices need the input unfolded as well.
        cheap = worth_deferring(2 * positions, height, width)
        # A small image's real gradient is larger than its factors, and is not kept once it is measured.
        bulky = (
            grad.is_cpu
            and positions < _SMALL_IMAGE
            and weight.numel() > 2 * (grad[0].numel() + input[0].numel())
        )
        if group.defers and weight.is_floating_point() and (cheap or bulky):
            group.borrow(grad, input)
            return group.defer([part], weight.shape, weight)
        if positions < _FEW_POSITIONS:
            return group.fresh(part.dense())
        if part.input.shape[2] <= _FEW_CHANNELS and grad.is_cpu and grad.shape[1] == 1:
            pieces = chunks(len(grad), _PADDED_CHANNELS * input[0].numel(), grad.device)
            return group.fresh(torch.cat([part.select(piece).as_correlation() for piece in pieces]))
    return group.fresh(_as_groups(grad, input, weight, geometry))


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
