"""Every private torch API that the checker and the watcher rely on."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

from dpcheck.tracing.patching import replaced

AutogradNode = Any
Operator = Any
LoaderIterator = _BaseDataLoaderIter
# The calls of modules and of TorchScript functions, beneath any patch of `nn.Module.__call__`.
OPAQUE_CALLS = ((nn.Module, "_call_impl"), (torch.jit.ScriptFunction, "__call__"))
# It is called with the autograd node, whenever a module's old-style backward hook is put on one.
LEGACY_HOOK_SET = (nn.Module, "_maybe_warn_non_full_backward_hook")
_HAS_LEGACY_HOOK = "dpcheck.legacy_hook"
# What only newer versions of torch tag.
_POINTWISE = ("leaky_relu", "_conj_physical")
_REDUCTIONS = (
    *("all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "linalg_vector_norm"),
    *(
        "logsumexp",
        "max",
        "mean",
        "min",
        "nansum",
        "norm",
        "prod",
        "std",
        "std_mean",
        "sum",
        "var",
        "var_mean",
    ),
)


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
        # In-place forms often lack the tags of their out-of-place copies.
        twin = getattr(getattr(torch.ops.aten, name, None), operator._overloadname, None)
        tags |= set(twin.tags) if twin else set()
    return Signature(
        name=name,
        arguments=tuple(argument.name for argument in schema.arguments),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        written=tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        pointwise=torch.Tag.pointwise in tags or name in _POINTWISE,
        reduction=name in _REDUCTIONS or any(tag.name == "reduction" for tag in tags),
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


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def share_state(mirror: nn.Module, module: nn.Module) -> None:
    """Have both hold the same parameters and buffers, even after either is converted or assigned to."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(mirror)[table] = getattr(module, table)


def share_children(mirror: nn.Module, module: nn.Module) -> None:
    vars(mirror)["_modules"] = module._modules


def gradient_hooks_of(parameter: Tensor) -> list[Callable[..., Any]]:
    return list((parameter._backward_hooks or {}).values())


def backward_hook_style(module: nn.Module) -> str:
    """A module takes hooks of one style only, even after they are removed."""
    return {None: "", True: "full", False: "legacy"}[module._is_full_backward_hook]


def note_legacy_hook(node: AutogradNode) -> None:
    node.metadata[_HAS_LEGACY_HOOK] = True


def runs_module_hook(node: AutogradNode) -> bool:
    return node.name().startswith("BackwardHookFunction") or _HAS_LEGACY_HOOK in node.metadata


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def backward_in_this_thread() -> contextlib.AbstractContextManager[None]:
    """A GPU's backward pass has a thread of its own, with none of the caller's frames or local state."""
    return torch.autograd.set_multithreading_enabled(False)


@contextlib.contextmanager
def eager_execution() -> Iterator[None]:
    """Run `torch.compile`d code as it was written, and backward passes under the line that starts them."""
    with (
        backward_in_this_thread(),
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def reentrant_checkpoints_inlined() -> Iterator[None]:
    """Put what a reentrant checkpoint hides from autograd back in the graph, with the same gradients."""

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        wanted = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        with torch.set_grad_enabled(wanted and torch.is_grad_enabled()):
            return function(*args)

    with replaced(torch.utils.checkpoint.CheckpointFunction, "apply", apply):
        yield


def custom_functions_run_by(run: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Have `run(function, forward, *args)` make the forward pass of every `autograd.Function`.

    `apply` is native, and often bound to a name beforehand, but it looks `forward` up at each call.
    """

    def look_up(function: type, name: str) -> Any:
        found = type.__getattribute__(function, name)
        if name != "forward":
            return found
        return functools.wraps(found)(lambda *args, **kwargs: run(function, found, *args, **kwargs))

    return replaced(torch.autograd.function.FunctionMeta, "__getattribute__", look_up)


def without_modes() -> contextlib.AbstractContextManager[Any]:
    """Keep our own tensor calls from every `TorchFunctionMode`."""
    return torch._C.DisableTorchFunction()


def is_mode_on(mode: TorchFunctionMode) -> bool:
    stack = (torch._C._get_function_stack_at(n) for n in range(torch._C._len_torch_function_stack()))
    return torch._C._is_torch_function_mode_enabled() and any(other is mode for other in stack)


def push_mode(mode: TorchFunctionMode) -> None:
    torch._C._push_on_torch_function_stack(mode)


def pop_if_on_top(mode: TorchFunctionMode) -> bool:
    depth = torch._C._len_torch_function_stack()
    if not depth or torch._C._get_function_stack_at(depth - 1) is not mode:
        return False
    torch._C._pop_torch_function_stack()
    return True


def remove_mode(mode: TorchFunctionMode) -> None:
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(modes):
        if other is not mode:
            push_mode(other)


def in_functorch() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_transformed(tensor: Tensor) -> bool:
    """Tell whether it is what `vmap` or `torch.func.grad` makes of a tensor, which has no storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def storage_of(tensor: Tensor) -> object:
    """Return what stands for `tensor`'s memory, which is the tensor itself if it has no plain storage."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor):
        return tensor.untyped_storage()
    return tensor


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def constant_operand(node: Any) -> float | None:
    """Return the number by which an autograd node of `mul` or `div` scales its one differentiable input."""
    live = [child is not None for child, _ in node.next_functions]
    if sum(live) != 1 or (node.name().startswith("Div") and not live[0]):
        return None
    # Reading a saved tensor reruns a checkpointed block, and the loss's own ops are in none.
    if len(node._input_metadata[0].shape) > 1:
        return None
    name = "other" if live[0] else "self"
    saved = getattr(node, f"_raw_saved_{name}", None)
    if getattr(saved, "unpack_hook", None) is not None:
        return None
    value = getattr(node, f"_saved_{name}", None)
    if isinstance(value, Tensor):
        return float(value) if value.numel() == 1 and not value.is_complex() else None
    return float(value) if isinstance(value, int | float) else None


def reduction_of(node: Any) -> str:
    """Say whether an autograd node takes a mean or a sum."""
    name = node.name().partition("Backward")[0].lower()
    return (
        name
        if name in ("mean", "sum")
        else {1: "mean", 2: "sum"}.get(getattr(node, "_saved_reduction", 0), "")
    )


def remove_hooks_of(owners: Sequence[object], module: torch.nn.Module) -> None:
    """Remove the module's hooks that are methods of `owners`, for which there are no handles."""
    for table in (module._forward_hooks, module._backward_hooks):
        for key, hook in list(table.items()):
            if any(getattr(getattr(hook, "func", hook), "__self__", None) is owner for owner in owners):
                del table[key]
