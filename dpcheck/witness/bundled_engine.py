"""Runs the bundled engine once: what it can do is known to the engine alone."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from dpcheck.batches import Batch
from dpcheck.reporting.findings import Place
from dpcheck.tracing.sources import Stack
from dpcheck.witness.bench import Bench
from dpcheck.witness.failures import Failure, without_values
from dpcheck_engine import StateLeakError, clipped_gradients


@dataclass(frozen=True)
class EngineRun:
    failure: Failure | None = None
    refused_state: tuple[str, ...] = ()
    # Why it ran the samples one at a time, if it did, and where.
    fallback: str | None = None
    fallback_place: Place | None = None


def run_bundled_engine(bench: Bench, batch: Batch) -> EngineRun:
    if any(batch.axes.values()):
        return EngineRun(Failure("it needs the samples on the first axis of every field", Stack()))
    bench.reset()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = clipped_gradients(bench.model, batch.take().data, bench.loss_fn, max_grad_norm=1.0)
    except StateLeakError as error:
        return EngineRun(refused_state=error.names)
    except Exception as error:
        return EngineRun(Failure.of(error, batch))
    if result.reason is None:
        return EngineRun()
    return EngineRun(
        None, (), without_values(result.reason, batch), Place(*result.source) if result.source else None
    )
