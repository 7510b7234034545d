"""The oracle: each sample's gradient, from a batch that holds that sample alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dpcheck.batches import Batch
from dpcheck.errors import CannotCheckError
from dpcheck.torch_internals import reentrant_checkpoints_inlined
from dpcheck.witness.bench import Bench
from dpcheck.witness.gradients import Gradients

# A larger batch is cut into this many parts, not into its samples.
_MOST_PARTS = 7


def sample_weight(sample: int) -> float:
    """Unequal weights, so that a weighted sum changes when samples' gradients are swapped or smeared."""
    return (-1) ** sample * (1 + sample / 2)


@dataclass(frozen=True)
class Loop:
    # What the batch's gradient is if the loss is the declared reduction of the samples' own.
    expected: Gradients
    # The rest describes single samples, and is empty for a batch that was cut into larger parts.
    weighted: Gradients
    lengths: list[dict[str, float]]


def run_loop(bench: Bench, batch: Batch, *, mean: bool, penalty: Gradients, weigh: bool = False) -> Loop:
    count = min(batch.size, _MOST_PARTS)
    expected, weighted, lengths = Gradients({}), Gradients({}), []
    for part in range(count):
        rows = range(part, batch.size, count)
        gradient = bench.gradient(batch, rows)
        sizes = gradient.lengths()
        if not all(size < float("inf") for size in sizes.values()):
            raise CannotCheckError("its gradient is not finite")
        expected.accumulate(gradient, len(rows) / batch.size if mean else 1)
        if weigh and count == batch.size:
            weighted.accumulate(gradient, sample_weight(part))
            lengths.append(sizes)
        del gradient
    if not mean:
        expected.accumulate(penalty, 1 - count)
    return Loop(expected, weighted, lengths)


def clipped_sum(
    bench: Bench, batch: Batch, bound: float, penalty: Gradients
) -> tuple[Gradients, dict[str, float]]:
    """Return the penalty plus each finite sample's clipped gradient, and the terms' lengths added up."""
    total, sizes = Gradients({}), penalty.lengths()
    total.accumulate(penalty)
    for row in range(batch.size):
        bench.reset()
        with reentrant_checkpoints_inlined(), bench.without_chance(batch, [row]) as part:
            loss = bench.loss(part)
            gradient = bench.gradient_of(loss).plus(penalty, -1)
        lengths = gradient.lengths()
        norm = math.hypot(*lengths.values())
        if loss.isfinite().all() and 0 < norm < math.inf:
            factor = min(1.0, bound / norm)
            total.accumulate(gradient, factor)
            sizes |= {name: sizes.get(name, 0.0) + factor * length for name, length in lengths.items()}
        del gradient
    return total, sizes
