"""What one recorded run holds."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from dpcheck.batches import Batch
from dpcheck.torch_internals import AutogradNode, time_of
from dpcheck.tracing.ownership import Effect
from dpcheck.tracing.shadows import Marks, Shadows
from dpcheck.tracing.sources import Stack


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor as one op read it."""

    argument: str
    node: fx.Node
    owned: bool
    mixed: bool
    needs_gradient: bool


@dataclass(eq=False, slots=True)
class Op:
    """One op of the run. Its node in the graph holds it as `meta["op"]`."""

    name: str
    node: fx.Node
    index: int
    clock: int
    stack: Stack
    call: ModuleCall | None
    operands: list[Operand]
    effect: Effect
    # Arguments that are not tensors, by name.
    settings: dict[str, Any]
    in_backward: bool
    shape: tuple[int, ...] = ()
    draws: bool = False
    # The op hands data to Python, as `.item()` does. `value` may be private, and is never reported.
    escapes: bool = False
    value: Any = None


def op_of(node: fx.Node) -> Op | None:
    return node.meta.get("op")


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
    output: Tensor | None
    output_marks: Marks | None
    output_mixed: bool
    output_nodes: list[AutogradNode]
    next_op: int
    overwrites_input: Op | None
    output_gradient: Tensor | None = None
    # A backward pass that the loss itself started went through this call.
    differentiated_at: Stack | None = None


@dataclass(eq=False)
class Trace:
    batch: Batch
    shadows: Shadows
    graph: fx.Graph = field(default_factory=fx.Graph)
    ops: list[Op] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    # Calls that ran again during the backward pass, as activation checkpointing makes them.
    recomputed: list[nn.Module] = field(default_factory=list)
    loss_op: Op | None = None

    def op_behind(self, node: AutogradNode) -> Op:
        """Return the op that made an autograd node, which is numbered just before the op runs."""
        position = bisect.bisect_right(self.ops, time_of(node), key=lambda op: op.clock)
        return self.ops[min(position, len(self.ops) - 1)]

    def writes_to(self, tensor: Tensor, start: int = 0) -> list[Op]:
        shadow = self.shadows.of(tensor)
        return [op for op in shadow.writers if op.index >= start]
