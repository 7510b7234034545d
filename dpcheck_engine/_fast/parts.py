"""Forms in which a batch of per-sample gradients is kept without being written out.

Each is a matrix for each sample: the parameter's first axis by all its others.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dpcheck_engine._fast.products import add_product

# Elements in a temporary copy: small enough to stay in a CPU's cache, and to leave peak memory alone.
CHUNK = 1 << 21
_ENOUGH_SAMPLES = 32
ALL = slice(None)

Factors = tuple[Tensor, Tensor]


def chunks(size: int, elements_each: int, device: torch.device) -> list[slice]:
    if device.type == "cpu":
        # A small model's whole step may take less memory than one chunk.
        elements = min(CHUNK, max(CHUNK // 4, _ENOUGH_SAMPLES * elements_each))
        threads = torch.get_num_threads()
    else:
        elements, threads = 16 * CHUNK, 1
    step = max(1, elements // max(1, elements_each))
    if 0 < size <= step:
        return [ALL]
    # A batched kernel gives each thread whole samples, and waits for the one that has the most.
    step -= step % min(step, threads)
    return [slice(start, start + step) for start in range(0, size, step)]


def worth_deferring(positions: int, height: int, width: int) -> bool:
    """Tell whether Gram matrices over `positions` cost less than real per-sample gradients."""
    return 0 < positions * (height + width) < height * width


class Part(ABC):
    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """Return what is kept, with samples first and the gradient's dtype in the first tensor."""

    @abstractmethod
    def select(self, samples: Any) -> Self:
        """Return the part for some of its samples."""

    @abstractmethod
    def dense(self) -> Tensor:
        """Return the real gradients, in any shape that has the samples first."""

    @abstractmethod
    def add_weighted(self, weights: Tensor, total: Tensor, *, overwrite: bool) -> None:
        """Add the samples' weighted sum to contiguous `total`, computing in the dtype of `weights`."""


@dataclass(frozen=True)
class Dense(Part):
    values: Tensor

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.values,)

    def select(self, samples: Any) -> Dense:
        return Dense(self.values[samples])

    def dense(self) -> Tensor:
        return self.values

    def in_memory_order(self) -> tuple[Tensor, list[int] | None]:
        """Return one row for each sample, with no copy of a transposed gradient, and any change of axes."""
        values = self.values
        if values.is_contiguous():
            return values.view(len(values), -1), None
        order = sorted(range(values.ndim - 1), key=lambda axis: -values.stride(axis + 1))
        return values.permute(0, *(axis + 1 for axis in order)).reshape(len(values), -1), order

    def add_weighted(self, weights: Tensor, total: Tensor, *, overwrite: bool) -> None:
        rows, order = self.in_memory_order()
        if order is None:
            total.view(-1).addmv_(rows.to(weights.dtype).T, weights, beta=0 if overwrite else 1)
            return
        target = total.permute(order)
        found = (weights @ rows.to(weights.dtype)).view(target.shape)
        (target.copy_ if overwrite else target.add_)(found)


class Product(Part):
    """For each sample, a sum over positions of outer products."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, int, int]:
        """The number of positions, the matrix's height and its width."""

    @abstractmethod
    def factors(self) -> tuple[Tensor, Tensor]:
        """Return tensors of shape (samples, positions, height) and (samples, positions, width)."""

    def gram_factors(self) -> tuple[Tensor, Tensor]:
        """Return the factors, with the second one's columns in whatever order is quickest."""
        return self.factors()

    def grams(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """Return both factors' Gram matrices, where there is a quicker way than through the factors."""
        return None

    def pieces(self) -> list[slice]:
        """Return the runs of samples for which `factors` may be called at once."""
        positions, height, width = self.sizes
        first = self.tensors()[0]
        return chunks(len(first), positions * (height + width), first.device)

    def in_turn(self, pieces: list[slice]) -> Iterator[tuple[slice, Self]]:
        """Yield each piece with its part, whose factors may be written over those of the part before."""
        return ((piece, self.select(piece)) for piece in pieces)

    def dense(self) -> Tensor:
        return self.multiplied_out(type(self).factors)

    def multiplied_out(self, factors: Callable[[Self], Factors]) -> Tensor:
        first = self.tensors()[0]
        found = first.new_empty(len(first), *self.sizes[1:])
        for piece, part in self.in_turn(self.pieces()):
            left, right = factors(part)
            torch.bmm(left.mT, right, out=found[piece])
        return found

    def add_weighted(self, weights: Tensor, total: Tensor, *, overwrite: bool) -> None:
        self.add_products(type(self).factors, weights, total.view(self.sizes[1:]), overwrite=overwrite)

    def add_products(
        self, factors: Callable[[Self], Factors], weights: Tensor, matrix: Tensor, *, overwrite: bool
    ) -> None:
        for piece, part in self.in_turn(self.pieces()):
            left, right = (factor.to(weights.dtype) for factor in factors(part))
            scale = weights[piece, None, None]
            left, right = (left * scale, right) if left.shape[2] < right.shape[2] else (left, right * scale)
            add_product(matrix, left.flatten(0, 1).T, right.flatten(0, 1), overwrite=overwrite)
            overwrite = False


@dataclass(frozen=True)
class Outer(Product):
    left: Tensor
    right: Tensor

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.left.shape[1], self.left.shape[2], self.right.shape[2]

    def tensors(self) -> tuple[Tensor, ...]:
        return self.left, self.right

    def select(self, samples: Any) -> Outer:
        if samples is ALL:
            return self
        return Outer(self.left[samples], self.right[samples])

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.left, self.right

    def pieces(self) -> list[slice]:
        return [ALL]


@dataclass(frozen=True)
class Rows(Part):
    """For each sample, `values[t]` added to row `indices[t]` of a table of `height` rows."""

    values: Tensor
    indices: Tensor
    height: int

    def tensors(self) -> tuple[Tensor, ...]:
        return self.values, self.indices

    def select(self, samples: Any) -> Rows:
        return replace(self, values=self.values[samples], indices=self.indices[samples])

    def merged(self, dtype: torch.dtype) -> Rows:
        """Return the same gradients with each table row in one position, and zeros in its others."""
        ordered = self.indices.sort(dim=1).values.contiguous()
        slots = torch.searchsorted(ordered, self.indices.contiguous())
        values = Rows(self.values.to(dtype), slots, slots.shape[1]).dense()
        return Rows(values, ordered, self.height)

    def dense(self) -> Tensor:
        size, _, width = self.values.shape
        starts = torch.arange(size, device=self.indices.device)[:, None] * self.height
        found = self.values.new_zeros(size * self.height, width)
        found.index_add_(0, (self.indices + starts).flatten(), self.values.flatten(0, 1))
        return found.view(size, self.height, width)

    def add_weighted(self, weights: Tensor, total: Tensor, *, overwrite: bool) -> None:
        if overwrite:
            total.zero_()
        scaled = self.values.to(weights.dtype) * weights[:, None, None]
        total.view(self.height, -1).index_add_(0, self.indices.flatten(), scaled.flatten(0, 1))


def written_out(parts: list[Part], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return the sum of the parts as real per-sample gradients."""
    total = None
    for part in _joined(parts, dtype if len(parts) > 1 else None):
        values = part.dense().to(dtype)
        values = values.reshape(len(values), *shape)
        total = values if total is None else total + values
    assert total is not None
    return total


def settled(parts: list[Part], shape: torch.Size, dtype: torch.dtype) -> list[Part]:
    """Reduce a parameter's uses to one `Dense`, or to at most one `Product` and one merged `Rows`."""
    if len(parts) == 1 and isinstance(parts[0], (Dense, Product)):
        return parts
    positions = sum(part.sizes[0] for part in parts if isinstance(part, Product))
    if any(isinstance(part, Dense) for part in parts) or (
        positions and not worth_deferring(positions, shape[0], math.prod(shape[1:]))
    ):
        return [Dense(written_out(parts, shape, dtype))]
    return [part.merged(dtype) if isinstance(part, Rows) else part for part in _joined(parts, dtype)]


def _joined(parts: list[Part], dtype: torch.dtype | None) -> list[Part]:
    """Join uses of one kind along their positions, which gives the cross terms between them."""
    products = [part for part in parts if isinstance(part, Product)]
    rows = [part for part in parts if isinstance(part, Rows)]
    if len(products) > 1:
        lefts, rights = zip(*(part.factors() for part in products), strict=True)
        products = [Outer(torch.cat(lefts, 1).to(dtype), torch.cat(rights, 1).to(dtype))]
    if len(rows) > 1:
        values, indices = zip(*(part.tensors() for part in rows), strict=True)
        rows = [Rows(torch.cat(values, 1).to(dtype), torch.cat(indices, 1), rows[0].height)]
    return [*(part for part in parts if isinstance(part, Dense)), *products, *rows]
