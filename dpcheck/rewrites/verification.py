"""Measures the loss and its gradient, to hold a rewrite to its claim that it keeps them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from dpcheck.batches import Batch
from dpcheck.rewrites.survey import borrowed
from dpcheck.rules._wording import percent
from dpcheck.subject import Subject
from dpcheck.witness.gradients import Gradients, gap_between


@dataclass(frozen=True)
class Measurement:
    loss: float
    gradient: Gradients
    loss_rounding: float
    gradient_rounding: float

    def difference_from(self, before: Measurement) -> str | None:
        """Say what moved by more than rounding explains."""
        if not math.isclose(
            self.loss, before.loss, rel_tol=self.loss_rounding, abs_tol=self.loss_rounding**2
        ):
            return "the loss changed"
        gap = gap_between(self.gradient, before.gradient)
        if names := gap.names_over(self.gradient_rounding):
            return f"the gradient of `{names[0]}` changed by {percent(gap.worst)}"
        return None


def measure(subject: Subject, batch: Batch) -> Measurement:
    with borrowed(subject) as bench:
        bench.reset()
        with bench.pinned(batch) as part:
            loss = float(bench.loss(part).detach())
        gradient = bench.gradient(batch)
    epsilon = max(torch.finfo(parameter.dtype).eps for parameter in bench.parameters.values())
    return Measurement(loss, gradient, math.sqrt(epsilon), bench.rounding)
