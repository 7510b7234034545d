"""Gradients by parameter name, and how far apart two of them are."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dpcheck.tracing.torch_internals import without_modes
from dpcheck_engine._base.sketch import LARGEST_KEPT, sketch

# A parameter's gap is measured against its own size plus this share of the whole, so that one small,
# wrong parameter shows while one whose true gradient is zero does not.
_FLOOR = 1e-2


def length(tensor: Tensor) -> float:
    with without_modes():
        return float(torch.linalg.vector_norm(_precise(tensor)))


def _precise(tensor: Tensor) -> Tensor:
    with without_modes():
        return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class Gradients:
    """A missing name has a gradient of zero. A large one is kept as its sketch, so a check can hold many."""

    by_name: dict[str, Tensor]
    # The true lengths of the sketched ones, until something is added to them.
    _exact: dict[str, float] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        whole = {name: value for name, value in self.by_name.items() if value.numel() > LARGEST_KEPT}
        self._exact.update({name: length(value) for name, value in whole.items() if not value.is_meta})
        object.__setattr__(self, "by_name", self.by_name | {n: sketch(value) for n, value in whole.items()})

    def plus(self, other: Gradients, scale: float = 1.0) -> Gradients:
        total = dict(self.by_name)
        for name, value in other.by_name.items():
            value = _precise(value)
            total[name] = torch.add(total[name], value, alpha=scale) if name in total else value * scale
        return Gradients(total)

    def accumulate(self, other: Gradients, scale: float = 1.0) -> None:
        for name, value in other.by_name.items():
            self._exact.pop(name, None)
            if name in self.by_name:
                self.by_name[name].add_(value, alpha=scale)
            else:
                self.by_name[name] = _precise(value) * scale

    def times(self, scale: float) -> Gradients:
        return self if scale == 1 else Gradients({}).plus(self, scale)

    def lengths(self) -> dict[str, float]:
        return {name: length(value) for name, value in self.by_name.items()} | self._exact

    def length(self) -> float:
        return math.hypot(*self.lengths().values())

    def share_of(self, whole: Gradients, names: Iterable[str] | None = None) -> float:
        """Return this gradient's length over `whole`'s, on the parameters named or else on all."""
        chosen = list(whole.by_name if names is None else names)
        part, total = (
            math.hypot(*(length(g.by_name[n]) for n in chosen if n in g.by_name)) for g in (self, whole)
        )
        return part / total if total else float(part > 0)

    def is_finite(self) -> bool:
        return math.isfinite(self.length())

    def multiple_of(self, other: Gradients) -> float:
        """Return the multiple of `other` that comes closest to this."""
        shared = self.by_name.keys() & other.by_name.keys()
        dot = sum(
            float((_precise(self.by_name[n]) * _precise(other.by_name[n]).conj()).sum().real) for n in shared
        )
        return dot / (other.length() ** 2 or 1.0)


@dataclass(frozen=True)
class Gap:
    """`overall` is relative to the wanted gradient's length, and `by_name` to each parameter's."""

    overall: float
    by_name: dict[str, float]

    @property
    def worst(self) -> float:
        return max(self.by_name.values(), default=0.0)

    def names_over(self, tolerance: float) -> list[str]:
        return sorted(
            (n for n, gap in self.by_name.items() if gap > tolerance), key=lambda n: -self.by_name[n]
        )


def gap_between(got: Gradients, wanted: Gradients) -> Gap:
    sizes = wanted.lengths()
    # One parameter at a time, so that no third gradient is held.
    differences = sizes | {
        name: length(_precise(value) - wanted.by_name[name] if name in sizes else value)
        for name, value in got.by_name.items()
    }
    return relative_gap(differences, sizes)


def relative_gap(differences: dict[str, float], sizes: dict[str, float]) -> Gap:
    def ratio(difference: float, size: float) -> float:
        if not math.isfinite(difference):
            return math.inf
        return difference / size if size else float(difference > 0)

    whole = math.hypot(*sizes.values())
    by_name = {
        name: ratio(value, sizes.get(name, 0.0) + _FLOOR * whole) for name, value in differences.items()
    }
    return Gap(ratio(math.hypot(*differences.values()), whole), by_name)
