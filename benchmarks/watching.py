"""What watching costs: `python benchmarks/watching.py [WORKLOAD.py]`.

A workload defines `make_model()`, `make_batch(n)`, `loss_fn(model, batch)` and `BATCH`. The default is a
26k-parameter network for digits, where fixed costs show. Exits 1 if a bar is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import runpy
import statistics
import sys
import time
import tracemalloc
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset
from workloads import small_cnn

import dpcheck

MOST_OVERHEAD, MOST_BYTES_A_STEP = 0.10, 64
FIRST_STEPS, BATCHES_AN_EPOCH = 6, 8

DEFAULT_WORKLOAD = {
    "BATCH": 256,
    "make_model": small_cnn,
    "make_batch": lambda n: (torch.randn(n, 1, 28, 28), torch.randint(10, (n,))),
    "loss_fn": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
}


def steps(workload: dict[str, Any]) -> Iterator[float]:
    """Yield the seconds of each step after the first ones, drawing its batch included."""
    torch.manual_seed(0)
    model, size = workload["make_model"](), workload["BATCH"]
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        data_loader=DataLoader(TensorDataset(*workload["make_batch"](size * BATCHES_AN_EPOCH)), size),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    taken, start = 0, time.perf_counter()
    while True:
        for batch in loader:
            optimizer.zero_grad()
            workload["loss_fn"](model, batch).backward()
            optimizer.step()
            taken += 1
            if taken > FIRST_STEPS:
                yield time.perf_counter() - start
            start = time.perf_counter()


def times(workload: dict[str, Any], count: int, *, watched: bool) -> list[float]:
    with dpcheck.watch() if watched else contextlib.nullcontext():
        running = steps(workload)
        return [next(running) for _ in range(count)]


def held() -> tuple[int, int]:
    """Return the bytes of Python's live allocations, and the number of live tensors."""
    gc.collect()
    # The interpreter's cache of attribute names fills for hundreds of steps, up to a fixed size.
    sys._clear_type_cache()
    return tracemalloc.get_traced_memory()[0], sum(type(each) is torch.Tensor for each in gc.get_objects())


def growth(workload: dict[str, Any], count: int) -> tuple[int, int]:
    """Return the bytes and tensors gained between `count` steps and ten times as many."""
    with dpcheck.watch():
        running, readings = steps(workload), []
        next(running)
        tracemalloc.start()
        for more in (count, 9 * count):
            for _ in range(more):
                next(running)
            readings.append(held())
        tracemalloc.stop()
    return readings[1][0] - readings[0][0], readings[1][1] - readings[0][1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?")
    parser.add_argument("--steps", type=int, default=24, help="steps to time in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    workload = runpy.run_path(options.workload) if options.workload else DEFAULT_WORKLOAD
    warnings.simplefilter("ignore")

    # Both arms draw the same batches, so each step is compared with itself, at its best over the rounds.
    rounds = [
        [times(workload, options.steps, watched=w) for w in (False, True)] for _ in range(options.rounds)
    ]
    plain, watched = (statistics.mean(map(min, zip(*arm, strict=True))) for arm in zip(*rounds, strict=True))
    overhead = watched / plain - 1
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"step: {1e3 * plain:.2f} ms with Opacus, {1e3 * watched:.2f} ms watched ({overhead:+.1%})")

    gained, tensors = growth(workload, options.steps)
    print(
        f"memory: {gained:+} bytes and {tensors:+} tensors from {options.steps} steps to {10 * options.steps}"
    )
    return int(overhead > MOST_OVERHEAD or tensors > 0 or gained > MOST_BYTES_A_STEP * 9 * options.steps)


if __name__ == "__main__":
    sys.exit(main())
