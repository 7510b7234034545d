"""Squared norms of per-sample gradients, each with a bound on its rounding error."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from dpcheck_engine._core.clipping import SLACK, row_norms, row_squares
from dpcheck_engine._fast import products
from dpcheck_engine._fast.parts import Dense, Part, Product, Rows, chunks


def squared_norms(parts: list[Part], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return each sample's squared norm and its error, for a parameter's settled parts."""
    first = parts[0]
    if not isinstance(first, Product):
        flat = first.in_memory_order()[0] if isinstance(first, Dense) else first.tensors()[0].flatten(1)
        return row_norms(flat, dtype)
    rows = parts[1] if len(parts) > 1 else None
    assert rows is None or isinstance(rows, Rows)
    squares, error = _of_product(first, rows, dtype)
    return squares, error.add_(squares.abs(), alpha=SLACK * torch.finfo(dtype).eps)


def _of_product(product: Product, rows: Rows | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    positions, height, width = product.sizes
    first = product.tensors()[0]
    copied = first.dtype != dtype or len(product.pieces()) > 1
    found = []
    pieces = chunks(len(first), positions * (positions + copied * (height + width)), first.device)
    for piece, part in product.in_turn(pieces):
        if rows is None and (grams := part.grams(dtype)) is not None:
            found.append(_of_grams(*grams, height, width))
            continue
        left, right = (factor.to(dtype) for factor in part.gram_factors())
        squares, error = _of_factors(left, right)
        if rows is not None:
            more, further = _with_rows(left, right, rows.select(piece))
            squares, error = squares + more, error + further
        found.append((squares, error))
    all_squares, errors = zip(*found, strict=True)
    return found[0] if len(found) == 1 else (torch.cat(all_squares), torch.cat(errors))


def _of_factors(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    info, height, width = torch.finfo(left.dtype), left.shape[2], right.shape[2]
    if left.shape[1] == 1:
        a, b = row_squares(left[:, 0], left.dtype), row_squares(right[:, 0], left.dtype)
        return a * b, (a * info.tiny) * width + (b * info.tiny) * height
    return _of_grams(products.grams(left), products.grams(right), height, width)


def _of_grams(a: Tensor, b: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    info = torch.finfo(a.dtype)
    a_length, b_length = (gram.diagonal(dim1=1, dim2=2).sqrt() for gram in (a, b))
    squares = (a * b).sum((1, 2))
    # A Gram entry is off by a share of its rows' lengths, however small the entry, and the other
    # Gram matrix multiplies that. Where positions cancel, this dwarfs the norm itself.
    error = _dot_error(height, info) * _quadratic(b.abs_(), a_length)
    error += _dot_error(width, info) * _quadratic(a.abs_(), b_length)
    underflow = (a_length.sum(1).square() * info.tiny) * width
    return squares, error + underflow + (b_length.sum(1).square() * info.tiny) * height


def _with_rows(left: Tensor, right: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    """Return what an embedding adds to a product on the same table: its own norm, and the cross term."""
    info = torch.finfo(left.dtype)
    own = row_squares(rows.values.flatten(1), left.dtype)
    picked = left.gather(2, rows.indices[:, None, :].expand(-1, left.shape[1], -1))
    cross = (picked * (right @ rows.values.mT)).sum((1, 2))
    lengths = vector_norm(right, dim=2)[:, :, None] * vector_norm(rows.values, dim=2)[:, None, :]
    error = 2 * _dot_error(right.shape[2], info) * (picked.abs_() * lengths).sum((1, 2))
    return own + 2 * cross, error + SLACK * info.eps * own


def _dot_error(length: int, info: torch.finfo) -> float:
    """Bound a dot product's error, as a share of its vectors' lengths: roundings add as a random walk."""
    return (4 + math.sqrt(length)) * info.eps / 2


def _quadratic(matrix: Tensor, vector: Tensor) -> Tensor:
    return (vector[:, None, :] @ matrix @ vector[:, :, None]).flatten()
