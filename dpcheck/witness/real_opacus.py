"""Takes one step with Opacus itself, where it is installed, and compares it with the one-sample loop."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from dpcheck.batches import Batch
from dpcheck.witness.bench import Bench
from dpcheck.witness.failures import Failure
from dpcheck.witness.gradients import Gap, Gradients, gap_between, relative_gap
from dpcheck.witness.loop import Loop, run_loop, sample_weight

MODELLED_VERSION = "1.6"


@functools.cache
def _import_opacus() -> tuple[Any, str]:
    try:
        import opacus
    except ModuleNotFoundError as error:
        if error.name == "opacus":
            return None, "Opacus is not installed"
        return None, f"Opacus cannot be imported ({error})"
    except Exception as error:
        return None, f"Opacus cannot be imported ({type(error).__name__}: {error})"
    return opacus, ""


def caveat() -> str:
    """Say what keeps the installed Opacus from confirming the rules, if anything does."""
    opacus, reason = _import_opacus()
    if opacus is None:
        return f"{reason}, so the verdict is from the rules for version {MODELLED_VERSION} alone"
    if not opacus.__version__.startswith(MODELLED_VERSION + "."):
        return f"the rules are for Opacus {MODELLED_VERSION}, and {opacus.__version__} is installed"
    return ""


@dataclass(frozen=True)
class Disagreement:
    failure: Failure | None = None
    gap: Gap | None = None


@dataclass(frozen=True, kw_only=True)
class OpacusStep:
    bench: Bench
    batch: Batch
    mode: str
    batch_first: bool
    loss_reduction: str

    def disagreement(self, loop: Loop) -> Disagreement | None:
        if _import_opacus()[0] is None:
            return None
        try:
            gap = self._gap(loop)
        except Exception as error:
            return Disagreement(failure=Failure.of(error, self.batch))
        tolerance = self.bench.rounding
        if gap.worst > tolerance / 20 and tolerance > 1e-5:
            # Not every model runs in float64. Its own precision then decides.
            with contextlib.suppress(Exception), self.bench.in_float64():
                self.bench.gradient(self.batch)
                wide = run_loop(self.bench, self.batch, mean=True, penalty=Gradients({}), weigh=True)
                gap, tolerance = self._gap(wide), 1e-4
        return Disagreement(gap=gap) if gap.worst > tolerance else None

    def _gap(self, loop: Loop) -> Gap:
        bench, size = self.bench, self.batch.size
        bench.reset()
        parameters = bench.parameters
        _, optimizer, *_ = (
            _import_opacus()[0]
            .PrivacyEngine(accountant="rdp")
            .make_private(
                module=bench.root,
                optimizer=torch.optim.SGD(parameters.values(), lr=0.0),
                criterion=torch.nn.CrossEntropyLoss(reduction=self.loss_reduction),
                data_loader=torch.utils.data.DataLoader(
                    torch.utils.data.TensorDataset(torch.zeros(size)), size
                ),
                noise_multiplier=0.0,
                max_grad_norm=1e9,
                poisson_sampling=False,
                grad_sample_mode=self.mode,
                batch_first=self.batch_first,
                loss_reduction=self.loss_reduction,
            )
        )
        with bench.pinned(self.batch) as part:
            bench.loss(part).backward()
        optimizer.step()
        kept = "_norm_sample" if self.mode == "ghost" else "grad_sample"
        found = {name: getattr(parameter, kept) for name, parameter in parameters.items()}
        for name, rows in found.items():
            if not isinstance(rows, torch.Tensor) or len(rows) != size:
                raise ValueError(f"{name} does not get one gradient for each sample")
        if not loop.lengths or not bench.repeatable(self.batch):
            return Gap(0.0, {})
        if self.mode == "ghost":
            wanted = {name: [lengths.get(name, 0.0) for lengths in loop.lengths] for name in found}
            differences = {
                name: math.dist(norms.flatten().tolist(), wanted[name]) for name, norms in found.items()
            }
            return relative_gap(differences, {name: math.hypot(*norms) for name, norms in wanted.items()})
        weighted = Gradients({})
        for sample in range(size):
            weighted.accumulate(
                Gradients({name: rows[sample] for name, rows in found.items()}), sample_weight(sample)
            )
        return gap_between(weighted, loop.weighted)
