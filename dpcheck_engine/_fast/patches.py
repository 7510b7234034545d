"""An ungrouped convolution's weight gradient, as a product of its output gradient and its unfolded input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpcheck_engine._base import fast_internals
from dpcheck_engine._base.internals import aten
from dpcheck_engine._fast.parts import Product


def margins(padding: tuple[int, ...]) -> list[int]:
    """Return a convolution's padding as `F.pad` takes it."""
    return [margin for each in reversed(padding) for margin in (each, each)]


@dataclass(frozen=True)
class Patches(Product):
    """The input is unfolded a few samples at a time, so that the copy stays in the cache.

    Both tensors have the axes (samples, images of a sample, channels, *space).
    """

    grad: Tensor
    input: Tensor
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    # Memory for the unfolded input. glibc seldom gives an aligned block that was freed out again at once.
    scratch: Tensor | None = field(default=None, kw_only=True)

    @property
    def sizes(self) -> tuple[int, int, int]:
        _, images, channels, *space = self.grad.shape
        return images * math.prod(space), channels, self.input.shape[2] * math.prod(self.kernel)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.grad, self.input

    def select(self, samples: Any) -> Patches:
        return replace(self, grad=self.grad[samples], input=self.input[samples])

    def in_turn(self, pieces: list[slice]) -> Iterator[tuple[slice, Patches]]:
        reusing = replace(self, scratch=self.input.new_empty(0))
        return ((piece, reusing.select(piece)) for piece in pieces)

    def factors(self) -> tuple[Tensor, Tensor]:
        """The copy moves whole rows of the image."""
        positions, _, width = self.sizes
        windows = self._windows(F.pad(self.input, margins(self.padding)) if any(self.padding) else self.input)
        first = 2 + len(self.kernel)
        columns = windows.permute(0, *range(first, windows.ndim), *range(1, first))
        return self._left(), self._copied(columns).view(len(columns), width, positions).mT

    def gram_factors(self) -> tuple[Tensor, Tensor]:
        """With channels last, the copy moves long runs even where the image is only a few pixels wide."""
        pixels = self.input.movedim(2, -1)
        padded = (F.pad(pixels, [0, 0, *margins(self.padding)]) if any(self.padding) else pixels).contiguous()
        windows = self._windows(padded.movedim(-1, 2)).movedim(-1 - len(self.kernel), -1)
        return self._left(), self._copied(windows).view(len(windows), *self.sizes[::2])

    def dense(self) -> Tensor:
        # Each layout is copied in runs: of a row's pixels, or of a window's.
        has_longer_runs = self.stride[-1] == 1 and self.grad.shape[-1] > self.input.shape[2] * self.kernel[-1]
        if has_longer_runs or math.prod(self.kernel) == 1:
            return super().dense().unflatten(2, (-1, *self.kernel))
        return self._channels_first(self.multiplied_out(Patches.gram_factors))

    def grams(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """Two windows' product is a sum of products of pixels, which overlapping windows share."""
        positions, space = self.sizes[0], self.input.shape[3:]
        if self.input.shape[1] > 1 or 2 * math.prod(space) ** 2 > positions**2 * math.prod(self.kernel):
            return None
        left, pixels = self._left().to(dtype), self.input[:, 0].flatten(2).to(dtype)
        pairs = F.pad((pixels.mT @ pixels).view(-1, *space, *space), margins(self.padding) * 2)
        windows = pairs.new_zeros(len(pairs), *self.grad.shape[3:], *self.grad.shape[3:])
        for offset in itertools.product(*map(range, self.kernel)):
            axes = zip(offset, self.dilation, self.stride, self.grad.shape[3:], strict=True)
            picked = [slice(k * gap, k * gap + step * (size - 1) + 1, step) for k, gap, step, size in axes]
            windows += pairs[(slice(None), *picked, *picked)]
        return left @ left.mT, windows.view(-1, positions, positions)

    def add_weighted(self, weights: Tensor, total: Tensor, *, overwrite: bool) -> None:
        if self._suits_convolution(weights.dtype):
            grad = self.grad * weights.view(-1, *[1] * (self.grad.ndim - 1))
            sides = grad.flatten(0, 1), self.input.flatten(0, 1).to(grad.dtype)
            geometry = self.stride, self.padding, self.dilation, False, [0] * len(self.kernel), 1
            found = aten.convolution_backward(*sides, total, None, *geometry, [False, True, False])[1]
        else:
            # With the longer side first, MKL shares the product out better.
            _, height, width = self.sizes
            matrix = total.new_empty(width, height).T
            self.add_products(Patches.gram_factors, weights, matrix, overwrite=True)
            found = self._channels_first(matrix)
        (total.copy_ if overwrite else total.add_)(found)

    def _suits_convolution(self, dtype: torch.dtype) -> bool:
        """oneDNN's kernel unfolds nothing. A GPU's may take a route that rounds more than the norms allow."""
        axes = zip(self.input.shape[3:], self.kernel, self.stride, self.padding, self.dilation, strict=True)
        room = tuple((size + 2 * pad - gap * (k - 1) - 1) // step + 1 for size, k, step, pad, gap in axes)
        # A transposed convolution's `output_padding` can leave room for more windows than it has.
        fits = room == self.grad.shape[3:]
        return fits and self.grad.is_cpu and dtype is torch.float32 and fast_internals.onednn_is_exact("conv")

    def _channels_first(self, matrices: Tensor) -> Tensor:
        """View products of `gram_factors` with the weight's own axes."""
        return matrices.unflatten(-1, (*self.kernel, -1)).movedim(-1, -1 - len(self.kernel))

    def _copied(self, windows: Tensor) -> Tensor:
        if self.scratch is None or windows.is_contiguous():
            return windows.contiguous()
        return self.scratch.resize_(windows.shape).copy_(windows)

    def _left(self) -> Tensor:
        return self.grad.transpose(1, 2).flatten(2).mT

    def _windows(self, padded: Tensor) -> Tensor:
        """Return a view with the axes (samples, images, *positions, channels, *kernel)."""
        by_sample, by_image, by_channel, *by_axis = padded.stride()
        within = [step * gap for step, gap in zip(by_axis, self.dilation, strict=True)]
        between = [step * gap for step, gap in zip(by_axis, self.stride, strict=True)]
        return padded.as_strided(
            (*padded.shape[:2], *self.grad.shape[3:], padded.shape[2], *self.kernel),
            (by_sample, by_image, *between, by_channel, *within),
        )
