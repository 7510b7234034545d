"""The private torch APIs that only the vectorised pass uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch.autograd import forward_ad

from dpcheck_engine._base.internals import no_dispatch_modes, products_are_exact

_VMAP_NEEDS = (
    DispatchKeySet(DispatchKey.FuncTorchDynamicLayerFrontMode)
    .add(DispatchKey.FuncTorchDynamicLayerBackMode)
    .add(DispatchKey.FuncTorchBatched)
    .add(DispatchKey.FuncTorchVmapMode)
    .add(DispatchKey.Conjugate)
    .add(DispatchKey.Negative)
)
_AUTOGRAD = DispatchKeySet(DispatchKey.AutogradFunctionality).add(DispatchKey.ADInplaceOrView)
_AUTOGRAD_AND_MODES = _AUTOGRAD.add(DispatchKey.Python).add(DispatchKey.PythonTLSSnapshot)


def onednn_is_exact(kernels: Literal["matmul", "conv"] = "matmul") -> bool:
    """Tell whether oneDNN is switched on, and computes float32 products in float32."""
    backend: Any = torch.backends.mkldnn
    return backend.enabled and products_are_exact(backend, kernels)


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def hollow(cls: type, shape: Sequence[int], strides: Any, offset: int | None, like: Any) -> Any:
    """Make an instance of a tensor subclass that has metadata and no memory."""
    tensor: Any = Tensor._make_wrapper_subclass(
        cls, shape, strides, offset, dtype=like.dtype, device=like.device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def restride(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> None:
    """Change a hollow tensor's metadata."""
    with no_dispatch_modes():
        tensor.as_strided_(shape, strides, offset)


class Vmap:
    """Applies torch's batching rule for one op, from inside a dispatch mode."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __enter__(self) -> Vmap:
        # A dispatch mode runs with every key above its own switched off, those of vmap included.
        excluded = torch._C._dispatch_tls_local_exclude_set() - _VMAP_NEEDS
        self._keys = torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
        self._keys.__enter__()
        self._level = _functorch._vmap_increment_nesting(self._size, "different")
        return self

    def __exit__(self, *error: Any) -> None:
        _functorch._vmap_decrement_nesting()
        self._keys.__exit__(*error)

    def hide(self, rows: Tensor) -> Tensor:
        return _functorch._add_batch_dim(rows, 0, self._level)

    def show(self, tensor: Tensor) -> Tensor:
        return _functorch._remove_batch_dim(tensor, self._level, self._size, 0)


def is_innermost(mode: Any) -> bool:
    depth = torch._C._len_torch_dispatch_stack()
    return depth > 0 and torch._C._get_dispatch_stack_at(depth - 1) is mode


def dispatches_straight_to(mode: Any) -> bool:
    """Tell whether an op that is called now meets nothing but autograd on its way to this mode."""
    return (
        is_innermost(mode)
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and forward_ad._current_level < 0
    )


def saves_plainly() -> bool:
    """Tell whether autograd now saves tensors without hooks. Before torch 2.8 that cannot be known."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is not None and top(True) is None


def keeps_graph() -> bool:
    """Tell whether what the current backward pass has saved may be read again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def below_autograd() -> Any:
    """Switch off autograd, and the innermost dispatch mode unless another is to see the ops after it."""
    is_alone = torch._C._len_torch_dispatch_stack() == 1
    return torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD_AND_MODES if is_alone else _AUTOGRAD)


def apply_function(function: Any, *args: Any) -> Any:
    """Call an autograd Function, without the steps in Python that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply(*args)


def is_asked_for(edge: tuple[Any, int]) -> bool:
    """Tell whether the current backward pass has a use for the gradient along one of `next_functions`."""
    try:
        return edge[0] is not None and torch._C._will_engine_execute_node(edge[0])
    except RuntimeError:
        return True  # It raises for just those leaves whose gradients `autograd.grad` returns.


def by_name(op: Any, args: Sequence[Any]) -> dict[str, Any]:
    """Name a call's positional arguments. Those at the end that have their defaults are missing."""
    return {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)}
