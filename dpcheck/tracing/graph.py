"""One recorded run: a `torch.fx.Graph`, and typed views of its nodes for the analyses to read.

The nodes hold every edge and argument. A node's `meta` adds what the run showed:

- `op`: the op that this node is, or for a helper node such as `getitem`, the op whose result it hands on.
- `read`: how its tensor stood when an op read it.

`export` adds keys of its own, and `graph_module` replaces them all with the public ones.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from dpcheck.diagnostics.stacks import Stack
from dpcheck.tracing.batches import Batch
from dpcheck.tracing.ownership import Effect
from dpcheck.tracing.shadows import Marks, Shadows
from dpcheck.tracing.torch_internals import AutogradNode, signature_of, time_of

# Ops that only rearrange or convert one tensor.
REARRANGING = {"view", "_unsafe_view", "squeeze", "unsqueeze", "expand", "t", "transpose", "permute"}
REARRANGING |= {"select", "slice", "alias", "detach", "clone", "_to_copy"}


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor as one op read it."""

    argument: str
    node: fx.Node
    owned: bool
    mixed: bool
    needs_gradient: bool
    # Its name, if it is a parameter or a buffer of the model.
    state: str | None


@dataclass(eq=False)
class Op:
    """A node that runs one ATen op, or hands a tensor's values to Python."""

    name: str
    node: fx.Node
    index: int
    clock: int
    stack: Stack
    call: ModuleCall | None
    effect: Effect
    in_backward: bool
    shape: tuple[int, ...] = ()
    # The op hands data to Python, as `.item()` does. `value` may be private, and is never reported.
    escapes: bool = False
    value: Any = None

    @property
    def _arguments(self) -> dict[str, Any]:
        if self.node.op == "call_method":
            return {"self": self.node.args[0]}
        return signature_of(self.node.target).bind(self.node.args, self.node.kwargs)

    @cached_property
    def operands(self) -> list[Operand]:
        return [
            Operand(name, node, *node.meta["read"])
            for name, value in self._arguments.items()
            for node in _tensor_nodes(value)
            if name != "out"
        ]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The arguments that are not tensors, by name."""
        return {name: value for name, value in self._arguments.items() if not _tensor_nodes(value)}

    @property
    def draws(self) -> bool:
        is_random = self.node.op == "call_function" and signature_of(self.node.target).random
        return is_random and self.settings.get("dropout_p") != 0

    @property
    def state_read(self) -> set[str]:
        return {operand.state for operand in self.operands if operand.state}


def _tensor_nodes(value: Any) -> list[fx.Node]:
    parts = value if isinstance(value, list | tuple) else [value]
    return [part for part in parts if isinstance(part, fx.Node) and "read" in part.meta]


def op_of(node: fx.Node) -> Op | None:
    return node.meta.get("op")


def after_write(tensor: Tensor, write: object) -> Tensor:
    """The edge from an in-place op to another view of the memory that it wrote."""
    return tensor


def readers_of(node: fx.Node) -> Iterator[Op]:
    for user in node.users:
        if (op := op_of(user)) and op.node is user:
            yield op
        elif user.target in (after_write, torch.ops.aten.detach.default):
            yield from readers_of(user)


@dataclass(eq=False)
class ModuleCall:
    module: nn.Module
    path: str
    parent: ModuleCall | None
    stack: Stack
    first_op: int
    started: int
    ended: int = 0
    # The rest is kept only for modules that own trainable parameters, while gradients are on.
    evidence: CallEvidence | None = None

    def made(self, node: AutogradNode) -> bool:
        return self.started <= time_of(node) < self.ended


@dataclass(eq=False)
class CallEvidence:
    """What a hook sees of one call."""

    training: bool
    # Detached aliases, as a hook keeps them: a later in-place write shows through.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Copies from before the call.
    original_args: tuple[Any, ...]
    input_nodes: list[AutogradNode]
    input_op: Op | None
    returned_type: type
    # Once the pass is over, it has only a shape, a dtype and a device.
    output: Tensor | None
    output_marks: Marks | None
    output_mixed: bool
    output_nodes: list[AutogradNode]
    next_op: int
    overwrites_input: Op | None
    overwrites_output: Op | None = None
    output_gradient: Tensor | None = None
    # A backward pass that the loss itself started went through this call.
    differentiated_at: Stack | None = None


@dataclass(eq=False)
class Trace:
    batch: Batch
    shadows: Shadows
    graph: fx.Graph = field(default_factory=fx.Graph)
    # What the `get_attr` nodes name: parameters, buffers and constants.
    attributes: dict[str, Any] = field(default_factory=dict)
    calls: list[ModuleCall] = field(default_factory=list)
    # Calls that ran again during the backward pass, as activation checkpointing makes them.
    recomputed: list[nn.Module] = field(default_factory=list)
    loss_op: Op | None = None

    @cached_property
    def ops(self) -> list[Op]:
        """The graph's ops in order, once it is complete."""
        return [op for node in self.graph.nodes if (op := op_of(node)) and op.node is node]

    def op_behind(self, node: AutogradNode) -> Op:
        """Return the op that made an autograd node, which is numbered just before the op runs."""
        position = bisect.bisect_right(self.ops, time_of(node), key=lambda op: op.clock)
        return self.ops[min(position, len(self.ops) - 1)]

    def writes_to(self, tensor: Tensor, start: int = 0) -> list[Op]:
        shadow = self.shadows.of(tensor)
        return [op for op in shadow.writers if op.index >= start]
