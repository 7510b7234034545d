"""The oracle: each sample's gradient, from a batch that holds that sample alone."""

from __future__ import annotations

from dataclasses import dataclass

from dpcheck.batches import Batch
from dpcheck.errors import CannotCheckError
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
