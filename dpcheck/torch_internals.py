"""Every private torch API that the checker relies on."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

AutogradNode = Any
Operator = Any


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first op imports torch._dynamo, which takes seconds.
        return False


@dataclass(frozen=True)
class Signature:
    """An operator's schema. `name` is that of its out-of-place form."""

    name: str
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    pointwise: bool
    reduction: bool
    random: bool
    changes_layout_only: bool
    needs_values: bool

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = {**self.defaults, **dict(zip(self.arguments, args, strict=False)), **kwargs}
        return {name: given.get(name) for name in self.arguments}


@functools.cache
def signature_of(operator: Operator) -> Signature:
    schema, name = operator._schema, operator.overloadpacket.__name__
    tags = set(operator.tags)
    if name.endswith("_") and not name.endswith("__"):
        name = name[:-1]
        # In-place forms often lack the tags of their out-of-place twins.
        twin = getattr(getattr(torch.ops.aten, name, None), operator._overloadname, None)
        tags |= set(twin.tags) if twin else set()
    return Signature(
        name=name,
        arguments=tuple(argument.name for argument in schema.arguments),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        written=tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        pointwise=torch.Tag.pointwise in tags,
        reduction=torch.Tag.reduction in tags,
        random=torch.Tag.nondeterministic_seeded in tags,
        needs_values=not tags.isdisjoint((torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)),
        changes_layout_only=torch.Tag.inplace_view in tags,
    )


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Keep the checker's own tensor ops from the modes that watch the model's."""
    return torch._C._DisableTorchDispatch()


def autograd_clock() -> int:
    """Return the number that the next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def time_of(node: AutogradNode) -> int:
    return node._sequence_nr()


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


def gradient_hooks_of(parameter: Tensor) -> list[Callable[..., Any]]:
    return list((parameter._backward_hooks or {}).values())


def has_legacy_backward_hook(module: nn.Module) -> bool:
    return module._is_full_backward_hook is False


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


@contextlib.contextmanager
def eager_execution() -> Iterator[None]:
    """Run `torch.compile`d code as it was written."""
    with (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else contextlib.nullcontext()
    ):
        yield


@contextlib.contextmanager
def reentrant_checkpoints_inlined() -> Iterator[None]:
    """Put what a reentrant checkpoint hides from autograd back in the graph, with the same gradients."""

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        wanted = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
            return function(*args)

    with mock.patch.object(torch.utils.checkpoint.CheckpointFunction, "apply", apply):
        yield
