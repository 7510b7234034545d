"""Clips samples and adds them up. Every contribution to the sums passes through here."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from dpcheck_engine._core.bounds import Bounds
from dpcheck_engine._fast.norms import squared_norms, sum_dtype, working_dtype
from dpcheck_engine._fast.parts import Dense, Part, settled

# A squared norm that is less certain than this is not used: that sample's gradient is formed instead.
_TOLERANCE = 1e-3
# Above this norm, squares near float32's limit, and clip factors near its smallest number.
_HUGE = 1e17


class Totals:
    """The clipped sums so far. Norms and clip factors are settled on the host, in float64."""

    def __init__(self, parameters: Mapping[str, Tensor], bounds: Bounds) -> None:
        self._parameters, self._bounds = parameters, bounds
        self._limits = torch.tensor(bounds.limits, dtype=torch.float64, device="cpu")[:, None]
        self._dtypes = {name: working_dtype(parameter) for name, parameter in parameters.items()}
        self._sums: dict[str, Tensor] = {}

    def sums(self) -> dict[str, Tensor]:
        return {
            name: self._sums[name].to(sum_dtype(like.dtype))
            if name in self._sums
            else torch.zeros_like(like, dtype=sum_dtype(like.dtype))
            for name, like in self._parameters.items()
        }

    def add_group(self, losses: Tensor, gradients: dict[str, list[Part]]) -> tuple[Tensor, list[int]]:
        """Add samples that ran together, and free `gradients` on the way.

        Return their norms (NaN for a sample that is not finite), and the positions of those that were
        left out because their norm is in doubt.
        """
        # A gradient that overflows a narrow dtype on its own must not count here either.
        kept = [part.tensors()[0].dtype for parts in gradients.values() for part in parts]
        kept += [self._parameters[name].dtype for name in gradients]
        ceiling = min([_HUGE, *(torch.finfo(dtype).max / 2 for dtype in set(kept))])
        for name, parts in gradients.items():
            gradients[name] = settled(parts, self._parameters[name].shape, self._dtypes[name])
        squares, errors = self._measure(gradients, len(losses))

        negligible = (1e-6 * self._limits.clamp(max=1)).square()
        certain = (errors <= _TOLERANCE * torch.maximum(squares, negligible)).all(0)
        norms = squares.clamp(min=0).sum(0).sqrt()
        finite = losses.isfinite()
        usable = finite & certain & (norms < ceiling)
        weights = (self._limits / (squares + errors).clamp(min=0).sqrt()).clamp(max=1)
        if not usable.all():
            # A weight of zero would not do: zero times NaN is NaN.
            chosen = usable.nonzero().flatten()
            weights = weights[:, chosen]
            for name, parts in gradients.items():
                gradients[name] = [part.select(chosen) for part in parts]
        if usable.any():
            self._add(gradients, weights)
        return norms.masked_fill(~finite, math.nan), (finite & ~usable).nonzero().flatten().tolist()

    def add_one(self, loss: float, gradient: Mapping[str, Tensor]) -> float:
        """Add a sample from its real gradient. Return its norm, or NaN where it is not finite."""
        if not math.isfinite(loss):
            return math.nan
        parts: dict[str, list[Part]] = {name: [Dense(grad[None])] for name, grad in gradient.items()}
        squares, errors = self._measure(parts, 1)
        scales = torch.ones_like(self._limits)
        if not squares.sum().sqrt() < _HUGE:
            for name, grad in gradient.items():
                peak = float(grad.abs().max()) if grad.numel() else 0.0
                if not math.isfinite(peak):
                    return math.nan
                scales[self._bounds.group[name]].clamp_(min=peak)
            for name, grad in gradient.items():
                scale = float(scales[self._bounds.group[name]])
                parts[name] = [Dense(grad.to(self._dtypes[name])[None] / scale)]
            squares, errors = self._measure(parts, 1)
        self._add(parts, torch.minimum(self._limits / (squares + errors).sqrt(), scales))
        return math.hypot(*(squares.sqrt() * scales).flatten().tolist())

    def _measure(self, gradients: Mapping[str, list[Part]], size: int) -> tuple[Tensor, Tensor]:
        """Return squared norms and their errors, as (groups, samples), with one transfer a device."""
        by_place: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]] = {}
        for name, parts in gradients.items():
            squares, error = squared_norms(parts, self._dtypes[name])
            groups, found = by_place.setdefault((squares.device, squares.dtype), ([], []))
            groups.append(self._bounds.group[name])
            found += (squares, error)
        total = self._limits.new_zeros(len(self._limits), 2, size)
        for groups, found in by_place.values():
            values = torch.stack(found).cpu().double().view(-1, 2, size)
            total.index_add_(0, torch.tensor(groups, device="cpu"), values)
        return total[:, 0], total[:, 1]

    def _add(self, gradients: dict[str, list[Part]], weights: Tensor) -> None:
        placed: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        while gradients:
            name, parts = gradients.popitem()
            like, dtype = self._parameters[name], self._dtypes[name]
            if (like.device, dtype) not in placed:
                placed[like.device, dtype] = weights.to(dtype).to(like.device)
            for part in parts:
                overwrite = name not in self._sums
                if overwrite:
                    self._sums[name] = torch.empty(like.shape, dtype=dtype, device=like.device)
                own = placed[like.device, dtype][self._bounds.group[name]]
                part.add_weighted(own, self._sums[name], overwrite=overwrite)
