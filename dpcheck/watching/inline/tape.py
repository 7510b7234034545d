"""Records how each tensor between a batch and its loss was made. A call of a model is one entry."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dpcheck.tracing.births import birth_of
from dpcheck.tracing.sources import Frame, Stack
from dpcheck.watching.labels import Labels, clock
from dpcheck.watching.models import bare
from dpcheck.watching.tables import IdTable
from dpcheck_engine._base.nested import children_of, rebuild
from dpcheck_engine._base.source import author_of

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop

# A loop that evaluates without a loader never clears the tape.
_LONGEST = 5000
_SCALARS = (Tensor.item, Tensor.__float__, Tensor.__int__)


@dataclass(eq=False, slots=True)
class Node:
    # A function, or a module.
    target: Any
    # The arguments and keywords, with a `Made` or an `Outside` for each tensor.
    arguments: Any
    frame: Frame | None
    with_gradients: bool
    # The oldest turn of the loop that it reads from.
    turn: int
    time: float = field(default_factory=clock)
    # For a private model: the values of its input tensors.
    inputs: tuple[Tensor, ...] = ()


@dataclass(frozen=True, slots=True)
class Made:
    node: Node
    position: int


@dataclass(eq=False, slots=True)
class Outside:
    """A tensor that the tape did not see being made: a field of the batch, a parameter or a constant."""

    tensor: Tensor
    labels: Labels


@dataclass(eq=False)
class Recording:
    """What one backward pass leaves for the model rules."""

    loss: Made | None
    value: Tensor | None
    calls: list[Node]
    criteria: list[Stack]
    reads_sizes: bool
    reached: list[Tensor]
    # The numbers that `.item()` took before the loss was finished.
    scalars: list[tuple[float, Made]] = field(default_factory=list)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*(map_leaves(function, part) for part in (value.start, value.stop, value.step)))
    if type(value) in (tuple, list, torch.Size):
        parts = [map_leaves(function, part) for part in value]
        return parts if type(value) is list else tuple(parts)
    if (
        isinstance(value, Tensor | Made | Outside | int | float | str)
        or (inner := children_of(value)) is None
    ):
        return function(value)
    return rebuild(value, {key: map_leaves(function, part) for key, part in inner.items()})


def _users_frame() -> Frame | None:
    frame: Any = sys._getframe(2)
    while frame is not None and author_of(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    return frame and Frame(frame.f_code, frame.f_lasti)


class Tape:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._made: IdTable[Made] = IdTable()
        self._outside: dict[int, Outside] = {}
        self._scalars: list[tuple[float, Made]] = []
        self._calls: list[Node] = []
        self._criteria: list[Stack] = []
        self._turn, self._length, self._reads_sizes = 0, 0, False

    @property
    def _is_on(self) -> bool:
        return len(self._loop.models.wrapped) > 0

    def clear(self) -> None:
        """Start a new turn. A graph that awaits its backward pass outlasts one, and no more."""
        for tensor, made in self._made.items():
            if tensor.grad_fn is None or made.node.turn != self._turn:
                self._made.pop(tensor)
        self._turn += 1
        self._outside, self._scalars, self._calls, self._criteria = {}, [], self._calls[-1:], []
        self._length, self._reads_sizes = 0, False

    def note_size_read(self) -> None:
        self._reads_sizes = True

    def note_criterion(self, module: nn.Module) -> None:
        if self._is_on and hasattr(module, "reduction") and len(self._criteria) < 4:
            self._criteria.append(birth_of(module))

    def _refer(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            made = self._made.get(value)
            # A custom autograd function computes without gradients, and then attaches its own.
            if made is not None and (made.node.with_gradients or value.grad_fn is None):
                return made
            if id(value) not in self._outside:
                self._outside[id(value)] = Outside(value, self._loop.flow.labels(value))
            return self._outside[id(value)]
        if type(value) in (int, float):
            # A number that `.item()` took from a tensor stands for that tensor.
            return next(
                (made for number, made in self._scalars if abs(value - number) <= 1e-5 * abs(number)), value
            )
        return value

    def _node(self, target: Any, args: Any, kwargs: Any) -> Node:
        if self._length > _LONGEST:
            self.clear()
        self._length += 1
        turns = [self._turn]

        def refer(value: Any) -> Any:
            found = self._refer(value)
            if isinstance(found, Made):
                turns.append(found.node.turn)
            return found

        arguments = map_leaves(refer, (args, kwargs))
        return Node(target, arguments, _users_frame(), torch.is_grad_enabled(), min(turns))

    def _keep(self, node: Node | None, outputs: list[Tensor]) -> None:
        if node is not None:
            for position, output in enumerate(outputs):
                if not isinstance(output, nn.Parameter):
                    self._made[output] = Made(node, position)

    def add_op(self, function: Any, args: Any, kwargs: Any, result: Any, outputs: list[Tensor]) -> None:
        if not self._is_on:
            return
        if outputs:
            self._keep(self._node(function, args, kwargs), outputs)
        elif function in _SCALARS and args[0] in self._made and self._is_distinctive(result):
            self._scalars = [(result, Made(self._node(function, args, kwargs), 0)), *self._scalars[:7]]

    def _is_distinctive(self, number: Any) -> bool:
        """Tell whether a later equal number must be this one. A small whole number is more often a size."""
        if not isinstance(number, int | float) or not math.isfinite(number):
            return False
        is_size = any(number in outside.tensor.shape for outside in self._outside.values())
        return number != int(number) or (number > 4 and not is_size)

    def prepare_write(self, function: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Node | None:
        if not self._is_on or len(targets) != 1 or self._loop.flow.parameter_behind(targets[0]) is not None:
            return None
        node = self._node(function, args, kwargs)
        outside = self._outside.pop(id(targets[0]), None)
        if outside is not None and outside.tensor.grad_fn is None:
            outside.tensor = outside.tensor.detach().clone()
        return node

    def finish_write(self, node: Node | None, targets: list[Tensor]) -> None:
        self._keep(node, targets)

    def prepare_call(self, module: nn.Module, args: Any, kwargs: Any) -> Node | None:
        if not self._is_on:
            return None
        node, inputs = self._node(bare(module), args, kwargs), []
        if node.with_gradients and self._loop.models.wrapper_of(node.target) is not None:
            map_leaves(
                lambda leaf: inputs.append(leaf.detach()) if isinstance(leaf, Tensor) else None,
                (args, kwargs),
            )
            node.inputs = tuple(inputs)
            self._calls = [*self._calls[-63:], node]
        return node

    def finish_call(self, node: Node | None, outputs: list[Tensor]) -> None:
        self._keep(node, outputs)

    def site_of(self, losses: list[Tensor]) -> Stack | None:
        made = self._made.get(losses[0]) if losses else None
        return Stack((made.node.frame,)) if made and made.node.frame else None

    def recording(self, losses: list[Tensor], reached: list[Tensor]) -> Recording:
        loss = self._made.get(losses[0]) if len(losses) == 1 else None
        value = losses[0].detach().clone() if loss else None
        scalars = [
            (number, made) for number, made in self._scalars if loss and made.node.time < loss.node.time
        ]
        return Recording(
            loss, value, list(self._calls), list(self._criteria), self._reads_sizes, reached, scalars
        )
