"""What stays the same for every pass of one call."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck_engine._base import internals
from dpcheck_engine._base.snapshot import State
from dpcheck_engine._core.backward import checked_loss, grads_set_aside, hooks_set_aside
from dpcheck_engine._core.bounds import trainable
from dpcheck_engine._core.randomness import Draws

LossFn = Callable[[Any, Any], Tensor]


class Problem:
    def __init__(self, model: nn.Module, loss_fn: LossFn) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be callable as loss_fn(model, batch), not {loss_fn!r}")
        if torch.is_inference_mode_enabled():
            raise RuntimeError("gradients cannot be computed under torch.inference_mode()")
        self.model, self.loss_fn = model, loss_fn
        self.parameters = trainable(model)
        self.state = State(model, loss_fn)
        self.draws = Draws(self.state.devices, self.state.generators)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Run a pass that leaves no trace on the model, however it ends."""
        parameters = self.parameters.values()
        try:
            with torch.enable_grad(), _op_by_op(), grads_set_aside(parameters), hooks_set_aside(parameters):
                yield
        finally:
            self.state.restore()
            torch.clear_autocast_cache()

    def loss(self, batch: Any) -> Tensor:
        return checked_loss(self.loss_fn(self.model, batch))


@contextlib.contextmanager
def _op_by_op() -> Iterator[None]:
    """Switch off the compilers, which would fuse ops into kernels that no mode sees."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if internals.DYNAMO in sys.modules:  # Otherwise nothing is compiled, and importing it takes seconds.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
