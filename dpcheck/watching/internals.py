"""Every private torch API that the watcher relies on, beyond the checker's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter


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
    if saved is not None and saved.unpack_hook is not None:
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
