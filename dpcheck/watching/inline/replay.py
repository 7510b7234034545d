"""Runs a recorded loss again, on the copy of the model and on any rows of the batch."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck.tracing.sources import Frame
from dpcheck.watching.flow import tensors_among
from dpcheck.watching.inline.program import Program
from dpcheck.watching.inline.tape import Made, Node, Outside, map_leaves
from dpcheck.watching.inline.twins import Twins
from dpcheck_engine._base.nested import tensors_in

_MAKE_NUMBERS = (Tensor.item, Tensor.__float__, Tensor.__int__, operator.mul, operator.truediv)


class NotReplayableError(Exception):
    """The tape does not hold enough to compute the loss on this batch."""


@functools.lru_cache(maxsize=1024)
def _caller_at(frame: Frame | None) -> Callable[..., Any]:
    """Return a function that makes a call from the script's own line, so that findings point there."""
    tree = ast.parse("lambda function, args, kwargs: function(*args, **kwargs)", mode="eval")
    file = __file__
    if frame is not None:
        file, positions = frame.code.co_filename, list(frame.code.co_positions())
        line, end_line, column, end_column = positions[max(frame.instruction, 0) // 2]
        line = line or frame.code.co_firstlineno
        for node in ast.walk(tree):
            vars(node).update(lineno=line, end_lineno=end_line or line)
            vars(node).update(col_offset=column or 0, end_col_offset=end_column or 0)
    return eval(compile(tree, file, "eval"), {})


class Replay:
    """A `loss_fn`. Its batch is a tuple of tensors, with the samples on the axis that the checker expects."""

    def __init__(self, program: Program, twins: Twins, *, batch_first: bool, reduction: str | None) -> None:
        """`reduction` is for a loss that was recorded before its samples were put together."""
        self._program, self._twins, self._batch_first = program, twins, batch_first
        self._reduction = reduction
        self._fields = [(leaf.tensor.detach(), axis) for leaf, axis in program.fields.items()]
        self._entry: Node | None = None
        self._alone = False
        self.resizable = program.formulas is not None

    def start_at(self, call: Node, *, alone: bool = False) -> None:
        """Take a model's own inputs as the batch. If `alone`, a stand-in loss of its outputs is the loss."""
        tables = [tensor for tensor in call.inputs if tensor.dim()]
        if not tables:
            raise NotReplayableError
        widest = max(tables, key=Tensor.numel)
        size = widest.shape[self._axis(widest)]
        self._entry, self._alone, self.resizable = call, alone, alone
        self._fields = [
            (
                t,
                self._axis(t)
                if t.dim() and t.shape[self._axis(t)] == size
                else 0
                if t.shape[:1] == (size,)
                else -1,
            )
            for t in call.inputs
        ]

    def _axis(self, tensor: Tensor) -> int:
        return 0 if self._batch_first or tensor.dim() < 2 else 1

    @property
    def size(self) -> int:
        return next((tensor.shape[axis] for tensor, axis in self._fields if axis >= 0), 0)

    def batch(self, rows: int | None = None) -> tuple[Tensor, ...]:
        fields = (
            (t.narrow(axis, 0, min(rows or self.size, self.size)), axis)
            for t, axis in self._fields
            if axis >= 0
        )
        return tuple(tensor.movedim(axis, self._axis(tensor)).clone() for tensor, axis in fields)

    def _given(self, batch: tuple[Tensor, ...]) -> Iterator[Tensor]:
        remaining = iter(batch)
        for recorded, axis in self._fields:
            if axis < 0:
                yield recorded.clone()
                continue
            tensor = next(remaining)
            if axis != self._axis(tensor):
                tensor = tensor.movedim(self._axis(tensor), axis).contiguous()
            yield tensor

    def __call__(self, model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
        size = batch[0].shape[self._axis(batch[0])]
        if size != self.size and not self.resizable:
            raise NotReplayableError
        program, given = self._program, list(self._given(batch))
        if self._alone and self._entry is not None:
            return self._stand_in(self._run(self._entry, self._entry_arguments(self._entry, given)), size)
        values: dict[Node, list[Any]] = {}
        known = dict(zip(program.fields, given, strict=True)) if self._entry is None else {}
        formulas = iter(program.formulas or ()) if size != self.size else None

        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, Made):
                return values[leaf.node][leaf.position]
            if isinstance(leaf, Outside):
                if leaf not in known:
                    known[leaf] = self._constant(leaf.tensor)
                return known[leaf]
            if formulas is not None and type(leaf) in (int, float):
                return next(formulas)(size)
            return leaf.clone_state() if isinstance(leaf, torch.Generator) else leaf

        for node in program.nodes:
            if node is self._entry:
                values[node] = self._run(node, self._entry_arguments(node, given))
            else:
                values[node] = self._run(node, map_leaves(resolve, node.arguments))
        last = program.recording.loss
        if last is None:
            raise NotReplayableError
        loss = resolve(last)
        return (
            _caller_at(last.node.frame)(getattr(torch, self._reduction), (loss,), {})
            if self._reduction
            else loss
        )

    def _entry_arguments(self, call: Node, given: list[Tensor]) -> Any:
        remaining = iter(given)

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Made) and leaf.node.target in _MAKE_NUMBERS:
                raise NotReplayableError
            return next(remaining) if isinstance(leaf, Made | Outside) else leaf

        return map_leaves(fill, call.arguments)

    def _run(self, node: Node, arguments: Any) -> list[Any]:
        args, kwargs = arguments
        is_module = isinstance(node.target, nn.Module)
        with torch.set_grad_enabled(node.with_gradients):
            result = _caller_at(node.frame)(
                self._twins.of(node.target) if is_module else node.target, args, kwargs
            )
        if is_module:
            return tensors_in(result)
        # An assignment to some elements returns nothing, and `.item()` a number.
        return tensors_among([result]) or [args[0] if result is None else result]

    def _constant(self, tensor: Tensor) -> Tensor:
        if self._twins.is_private(tensor):
            return self._twins.of(tensor)
        if tensor.grad_fn is None:
            return tensor.detach().clone()
        for call in self._program.calls:
            for module in call.target.modules():
                for name, value in vars(module).items():
                    if value is tensor:
                        return getattr(self._twins.of(module), name)
        raise NotReplayableError

    def _stand_in(self, outputs: list[Tensor], size: int) -> Tensor:
        terms = [
            output if not output.dim() else output.square().sum() / size
            for output in outputs
            if output.requires_grad
        ]
        if not terms:
            raise NotReplayableError
        return functools.reduce(torch.add, terms)
