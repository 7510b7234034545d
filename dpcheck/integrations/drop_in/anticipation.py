"""Spares a steady loop its own forward pass.

When the loop calls the model, the engine does the step's work on the last step's loss, and its outputs serve
the loop. The step uses that work only if this loss turns out to be the same, read from the same state.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck.integrations.drop_in.entries import Delivery, Entry, Given, Made, leaves_of, map_leaves
from dpcheck.integrations.drop_in.replay import Replay, Slot
from dpcheck.integrations.drop_in.state import CallState
from dpcheck.integrations.drop_in.tape import Tape
from dpcheck_engine import PrivateGradients
from dpcheck_engine._base.values import same

_NO_MODEL = nn.Module()


class Anticipation:
    def __init__(self, replay: Replay, call: Entry, state: CallState, tape: Tape) -> None:
        """`state` is the call's own, just taken. It spares a second walk of the model."""
        self._replay, self._call, self._states = replay, call, [state]
        if others := [each for each in replay.program.objects if each is not call.target]:
            # Of a plain object, a walk follows only what the code that it has met names.
            is_apart = all(isinstance(each, nn.Module | Tensor) for each in others)
            self._states.append(CallState(_NO_MODEL if is_apart else call.target, others, tape.changed))
        self._is_done = False

    def run(self, gradients: PrivateGradients, delivery: Delivery, inputs: list[Tensor]) -> Tensor | None:
        """Return the call's result, if the engine's pass has made that very call."""
        replay, instructions = self._replay, self._replay.program.instructions
        replay.shown_index = next((i for i, each in enumerate(instructions) if self._is_call(each)), None)
        if replay.shown_index is None:
            return None
        try:
            shown = gradients.anticipate(delivery.sample, delivery.rows, replay.loss_fn)
        except Exception:
            return None  # The step does this work again, and raises it if its own loss does.
        finally:
            replay.shown_index = None
            for state in self._states:
                state.finish()
        if any(state.has_written for state in self._states):
            for state in self._states:
                state.undo()
            self._states[0].begin_again()
            return None
        self._is_done = True
        size = len(delivery.sample.indices)
        if not shown or not all(isinstance(rows, Tensor) and len(rows) == size for rows in shown):
            return None
        *given, result = shown
        return result if same(given, inputs) else None

    def _is_call(self, each: Any) -> bool:
        call = self._call
        if each.target is not call.target or (each.modes, each.autocast) != (call.modes, call.autocast):
            return False
        return bool(each.with_gradients and _without_tensors(each) == _without_tensors(call))

    def holds(self) -> bool:
        """Tell whether the work was done, and nothing that it read has changed since."""
        return self._is_done and not any(state.undo() for state in self._states)


def _without_tensors(call: Any) -> Any:
    return map_leaves(lambda leaf: Tensor if type(leaf) in (Made, Slot) else leaf, call.arguments)


def can_be_served(call: Entry, inputs: list[Tensor]) -> bool:
    leaves = leaves_of(call.arguments)
    is_plain = sum(type(leaf) is Made for leaf in leaves) == len(inputs) and Given not in map(type, leaves)
    return is_plain and call.with_gradients and not any(tensor.requires_grad for tensor in inputs)


def served(result: Tensor, model: nn.Module, compute: Callable[[], Tensor]) -> Tensor:
    """Return `result` with a gradient, for which `compute` makes the call after all."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    output: Tensor = _Served.apply(lambda: result, compute, *trained)
    return output


class _Served(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Callable[[], Tensor], compute: Any, *trained: Tensor) -> Tensor:
        ctx.compute = compute
        ctx.save_for_backward(*trained)
        # Not a view, which the loop could not change in place.
        return result().data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        trained, create_graph = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            output = ctx.compute()
        found = torch.autograd.grad(output, trained, gradient, create_graph=create_graph, allow_unused=True)
        return None, None, *found
