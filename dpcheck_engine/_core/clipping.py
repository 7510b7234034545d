"""Clips samples and adds them up."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.linalg import vector_norm

from dpcheck_engine._core.bounds import Bounds

# Above this norm, squares near float32's limit, and clip factors near its smallest number.
HUGE = 1e17
# In units of the dtype's epsilon: covers a blocked sum of squares, the clip factor and its product.
SLACK = 16
# A long sum of squares loses digits, so squares are summed in blocks of this length.
_BLOCK = 256


class Totals:
    """The clipped sums so far. Norms and clip factors are settled on the host, in float64.

    Attributes:
        clipped: How many of the samples were over a bound.
    """

    def __init__(self, parameters: Mapping[str, Tensor], bounds: Bounds) -> None:
        self._parameters, self._bounds = parameters, bounds
        self._limits = torch.tensor(bounds.limits, dtype=torch.float64, device="cpu")[:, None]
        self._dtypes = {name: sum_dtype(parameter.dtype) for name, parameter in parameters.items()}
        self._sums: dict[str, Tensor] = {}
        self.clipped = 0

    def sums(self) -> dict[str, Tensor]:
        return {
            name: self._sums[name].to(sum_dtype(like.dtype))
            if name in self._sums
            else torch.zeros_like(like, dtype=sum_dtype(like.dtype))
            for name, like in self._parameters.items()
        }

    def add(self, loss: float, gradient: Mapping[str, Tensor]) -> float:
        """Add one sample. Return its norm, or NaN where it is not finite and so adds nothing."""
        if not math.isfinite(loss):
            return math.nan
        group, scales = self._bounds.group, torch.ones_like(self._limits)
        squares, errors = self._measure(gradient)
        if not squares.sum().sqrt() < HUGE:
            for name, grad in gradient.items():
                peak = float(grad.abs().max()) if grad.numel() else 0.0
                if not math.isfinite(peak):
                    return math.nan
                scales[group[name]].clamp_(min=peak)
            gradient = {n: g.to(self._dtypes[n]) / float(scales[group[n]]) for n, g in gradient.items()}
            squares, errors = self._measure(gradient)
        factors = torch.minimum(self._limits / (squares + errors).sqrt(), scales).flatten().tolist()
        self.clipped += bool((squares.sqrt() * scales > self._limits).any())
        for name, grad in gradient.items():
            self._add_scaled(name, grad, factors[group[name]])
        return math.hypot(*(squares.sqrt() * scales).flatten().tolist())

    def _add_scaled(self, name: str, grad: Tensor, factor: float) -> None:
        if name not in self._sums:
            self._sums[name] = grad.new_zeros(grad.shape, dtype=self._dtypes[name])
        self._sums[name].add_(grad.to(self._dtypes[name]), alpha=factor)

    def _measure(self, gradient: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        rows = {name: grad.reshape(1, -1) for name, grad in gradient.items()}
        return self._by_group({name: row_norms(row, self._dtypes[name]) for name, row in rows.items()}, 1)

    def _by_group(self, measured: Mapping[str, tuple[Tensor, Tensor]], size: int) -> tuple[Tensor, Tensor]:
        """Add up parameters' squared norms and errors as (groups, samples), with one transfer a device."""
        by_place: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]] = {}
        for name, (squares, error) in measured.items():
            groups, found = by_place.setdefault((squares.device, squares.dtype), ([], []))
            groups.append(self._bounds.group[name])
            found += (squares, error)
        total = self._limits.new_zeros(len(self._limits), 2, size)
        for groups, found in by_place.values():
            values = torch.stack(found).cpu().double().view(-1, 2, size)
            total.index_add_(0, torch.tensor(groups, device="cpu"), values)
        return total[:, 0], total[:, 1]


def row_norms(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return each row's squared norm, and a bound on its error from rounding and underflow."""
    squares, info = row_squares(rows, dtype), torch.finfo(dtype)
    return squares, torch.full_like(squares, rows.shape[1] * info.tiny).add_(squares, alpha=SLACK * info.eps)


def row_squares(rows: Tensor, dtype: torch.dtype) -> Tensor:
    length = rows.shape[1]
    if length <= _BLOCK:
        return vector_norm(rows, dim=1, dtype=dtype).square_()
    whole = length // _BLOCK * _BLOCK
    blocks = (rows if whole == length else rows[:, :whole]).view(rows.shape[0], -1, _BLOCK)
    squares = vector_norm(blocks, dim=2, dtype=dtype).square_().sum(1)
    return squares if whole == length else squares.add_(row_squares(rows[:, whole:], dtype))


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
