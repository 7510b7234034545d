"""Epsilon for a number of Poisson-sampled Gaussian steps. All the arithmetic is `dp-accounting`'s."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

INSTALL = "pip install 'dpcheck[train]'"

_FINEST_GRID = 1e-4
_MOST_POINTS = 1e6
_NOISE_RANGE = (1e-2, 1e6)


class Mechanism(NamedTuple):
    """All that epsilon depends on in one step. The bound cancels, since the noise is a multiple of it."""

    sample_rate: float
    noise_multiplier: float


class Accountant:
    """Composes privacy loss distributions, and keeps the product of all but the current mechanism.

    A schedule that changes the noise at every step then costs one composition a step.
    """

    def __init__(self, finest_grid: float = _FINEST_GRID) -> None:
        self._finest_grid = finest_grid
        self._counts: Counter[Mechanism] = Counter()
        self._product: Any = None
        self._grid = 0.0

    def epsilon(self, counts: Mapping[Mechanism, int], current: Mechanism, delta: float) -> float:
        """Return an upper bound on epsilon, for neighbours that differ by adding or removing a record."""
        wanted = +Counter(counts)
        if not wanted:
            return 0.0
        grid = max(_grid(wanted), self._finest_grid)
        if grid == math.inf:
            return math.inf
        if grid != self._grid or not self._counts <= wanted:
            self._counts, self._product, self._grid = Counter(), None, grid
        missing = wanted - self._counts
        last = missing.pop(current, 0)
        for mechanism, steps in missing.items():
            self._product, self._counts = (
                self._times(mechanism, steps),
                self._counts + Counter({mechanism: steps}),
            )
        whole = self._times(current, last) if last else self._product
        return float(whole.get_epsilon_for_delta(delta))

    def _times(self, mechanism: Mechanism, steps: int) -> Any:
        factor = _one_step(mechanism, self._grid)
        factor = factor.self_compose(steps) if steps > 1 else factor
        return factor if self._product is None else self._product.compose(factor)


def epsilon_of(sample_rate: float, noise_multiplier: float, steps: int, delta: float) -> float:
    mechanism = Mechanism(sample_rate, noise_multiplier)
    return Accountant().epsilon({mechanism: steps}, mechanism, delta)


@functools.lru_cache(maxsize=64)
def noise_for(sample_rate: float, steps: int, epsilon: float, delta: float) -> float:
    """Return a noise multiplier that spends at most `epsilon`, and at least 99.9% of it where one does."""
    mechanism, noise = functools.partial(Mechanism, sample_rate), 1.0
    # A coarse grid finds the neighbourhood in a tenth of the time. The fine one has the last word.
    for grid in (10 * _FINEST_GRID, _FINEST_GRID):

        def spend(noise: float, grid: float = grid) -> float:
            return Accountant(grid).epsilon({mechanism(noise): steps}, mechanism(noise), delta)

        noise, spent = _search(spend, noise, epsilon)
    if spent > epsilon:
        raise ValueError(
            f"no noise multiplier up to {noise:g} reaches epsilon {epsilon!r} at delta {delta!r} "
            f"in {steps} steps"
        )
    return noise


def _search(spend: Callable[[float], float], noise: float, epsilon: float) -> tuple[float, float]:
    """Return a noise multiplier and what it spends, which passes `epsilon` only at the end of the range."""
    (least, most), aim, stride = _NOISE_RANGE, 0.9995 * epsilon, 1
    too_little = enough = None
    while True:
        spent = spend(noise)
        if 0.999 * epsilon <= spent <= epsilon or noise == (most if spent > epsilon else least):
            return noise, spent
        too_little, enough = ((noise, spent), enough) if spent > epsilon else (too_little, (noise, spent))
        if too_little is None or enough is None:
            noise *= min(max(min(spent / aim, 16) ** stride, 0.7), 16)
            stride = min(2 * stride, 128)
        elif enough[0] < 1.0002 * too_little[0]:
            return enough
        else:
            noise = _between(too_little, enough, aim)
        # The number that a user copies into a script must be the one that was tried.
        noise = float(f"{min(max(noise, least), most):.6g}")


def shown(epsilon: float) -> str:
    """Round up, so that a printed epsilon is still a bound."""
    return f"{math.ceil(epsilon * 1e4) / 1e4:.4f}" if math.isfinite(epsilon) else "inf"


def _between(low: tuple[float, float], high: tuple[float, float], epsilon: float) -> float:
    """Interpolate between two (noise, epsilon) pairs: one is nearly a power of the other."""
    usable = math.isfinite(low[1]) and high[1] > 0
    share = math.log(low[1] / epsilon) / math.log(low[1] / high[1]) if usable else 0.5
    return low[0] * (high[0] / low[0]) ** min(max(share, 0.05), 0.95)


def _grid(counts: Mapping[Mechanism, int]) -> float:
    """Return the spacing of privacy losses, or infinity where the noise is too small to bound anything.

    The library's own spacing needs gigabytes once epsilon is in the thousands. It rounds losses against
    us, so a coarser spacing can only overstate epsilon.
    """
    widest = variance = 0.0
    for (rate, noise), steps in counts.items():
        if noise < 1e-4:
            return math.inf
        shift = noise**-2
        widest = max(widest, shift + 20 / noise)
        rare = rate * shift + rate * (1 - rate) * shift**2 / 4
        variance += steps * min(rate**2 * math.expm1(min(shift, 100)), rare)
    coarser = (widest + 20 * math.sqrt(variance)) / (_MOST_POINTS * _FINEST_GRID)
    grid = _FINEST_GRID * 2 ** math.ceil(math.log2(max(coarser, 1)))
    return grid if grid < 100 else math.inf


@functools.lru_cache(maxsize=4)
def _one_step(mechanism: Mechanism, grid: float) -> Any:
    try:
        from dp_accounting.pld import privacy_loss_distribution
    except ImportError as error:
        raise ImportError(f"computing epsilon needs dp-accounting: {INSTALL}") from error
    noise = min(mechanism.noise_multiplier, _NOISE_RANGE[1])
    return privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=mechanism.sample_rate, value_discretization_interval=grid
    )
