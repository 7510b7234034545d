"""Every private torch API that the engine uses."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch.autograd.graph import _engine_run_backward
from torch.utils._python_dispatch import TorchDispatchMode

DYNAMO = "torch._dynamo"
aten = torch.ops.aten
no_function_modes = torch._C.DisableTorchFunction
no_function_override: Any = torch._C._disabled_torch_function_impl
no_dispatch_modes = torch._C._DisableTorchDispatch

# Their schemas do not declare that they update the running statistics (arguments 3 and 4).
_BATCH_NORMS = {aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm}
# Their schemas do not declare that they return views.
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
# A random op draws nothing where one of these arguments is zero or False.
_SWITCHES = {"dropout_p", "dropout", "train", "training"}
# Where the state of a host generator keeps the Mersenne Twister's 624 words, each padded to 8 bytes.
TWISTER = slice(24, 24 + 624 * 8)
_BATCHING_KEYS = ("FuncTorchBatched", "FuncTorchBatchedDecomposition", "FuncTorchVmapMode")
_VMAP_NEEDS = (
    DispatchKeySet(DispatchKey.FuncTorchDynamicLayerFrontMode)
    .add(DispatchKey.FuncTorchDynamicLayerBackMode)
    .add(DispatchKey.FuncTorchBatched)
    .add(DispatchKey.FuncTorchVmapMode)
    .add(DispatchKey.Conjugate)
    .add(DispatchKey.Negative)
)


class DispatchMode(TorchDispatchMode):
    """Sees every ATen op, below autograd, in the forward and the backward pass."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # True would import torch._dynamo, which takes seconds, at the first op.
        return False


@dataclass(frozen=True)
class OpFacts:
    """What an op's schema and tags say about it."""

    name: str = ""
    writes: tuple[tuple[int, str], ...] = ()
    may_write: bool = False
    opaque: bool = False
    view: bool = False
    reshapes_in_place: bool = False
    takes_out: bool = False
    pointwise: bool = False
    random: bool = False
    switches: tuple[tuple[int, str, Any], ...] = ()
    batchable: bool = False


@functools.cache
def facts_of(op: Any) -> OpFacts:
    if not isinstance(op, torch._ops.OpOverload):
        return OpFacts(opaque=True)
    arguments = op._schema.arguments
    writes = tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write)
    return OpFacts(
        name=str(op.overloadpacket),
        writes=writes,
        may_write=bool(writes) or op.overloadpacket in _BATCH_NORMS,
        view=op.is_view or op.overloadpacket in _UNDECLARED_VIEWS,
        reshapes_in_place=torch.Tag.inplace_view in op.tags,
        takes_out=any(a.is_out for a in arguments),
        # `equal` is tagged as pointwise, and gives one answer for all elements.
        pointwise=torch.Tag.pointwise in op.tags and torch.Tag.data_dependent_output not in op.tags,
        random=torch.Tag.nondeterministic_seeded in op.tags,
        switches=tuple((i, a.name, a.default_value) for i, a in enumerate(arguments) if a.name in _SWITCHES),
        batchable=torch._C._dispatch_has_kernel(op.name())
        and any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in _BATCHING_KEYS),
    )


def draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell whether a call takes random numbers."""
    facts = facts_of(op)
    return facts.random and all(
        (args[i] if i < len(args) else kwargs.get(name, default)) != 0 for i, name, default in facts.switches
    )


def default_generator(device: torch.device) -> torch.Generator:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    return module.default_generators[index]


def identity(generator: Any) -> int:
    """Identify a generator, which reaches a dispatch mode in a new Python object each time."""
    return generator._cdata


def seed_fully(generator: torch.Generator, digest: Callable[[int], bytes]) -> None:
    """Seed from as many bytes as a generator holds. `manual_seed` sets only 32 bits on the host."""
    generator.manual_seed(int.from_bytes(digest(8)))
    if generator.device.type == "cpu":
        state = generator.get_state()
        words = bytearray(digest(TWISTER.stop - TWISTER.start))
        state[TWISTER] = torch.frombuffer(words, dtype=torch.uint8)
        generator.set_state(state)


def onednn_is_exact() -> bool:
    """Tell whether oneDNN is switched on, and computes float32 products in float32."""
    backend: Any = torch.backends.mkldnn
    return backend.enabled and backend.matmul.fp32_precision in ("none", "ieee")


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def is_cond(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator) and func.name() == "cond"


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that a call changes in place."""
    if getattr(op, "overloadpacket", None) in _BATCH_NORMS:
        return list(args[3:5]) if args[5] else []
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in facts_of(op).writes]


def memory_of(tensor: Tensor) -> int:
    """Identify the memory that a tensor shares with its views, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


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


def run_backward(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor], *, keep_graph: bool
) -> Any:
    """Return the gradients of `inputs`; where there are none, accumulate into every leaf's `.grad`.

    Unlike `torch.autograd.grad`, this leaves function modes on for code that a checkpoint runs again.
    """
    return _engine_run_backward(
        tuple(outputs), tuple(seeds), keep_graph, False, tuple(inputs), True, accumulate_grad=not inputs
    )


def is_for_a_bias() -> bool:
    """Tell whether autograd is in a linear layer's own backward, whose bias is a leaf."""
    node = torch._C._current_autograd_node()
    if type(node).__name__ != "AddmmBackward0":
        return False
    return type(node.next_functions[0][0]).__name__ == "AccumulateGrad"


def needs_plain_backward(node: Any) -> bool:
    """Tell whether a custom Function may refuse a backward pass that names its inputs, as checkpoints do."""
    backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
    code = getattr(backward and inspect.unwrap(backward), "__code__", None)
    return "Checkpoint" in type(node).__name__ or "_is_checkpoint_valid" in getattr(code, "co_names", ())


def gradient_hooks(tensors: Iterable[Tensor]) -> list[dict[int, Any]]:
    """Return the live tables of the hooks that are registered on tensors, where they hold any."""
    with no_function_modes():
        return [each for t in tensors for each in (t._backward_hooks, t._post_accumulate_grad_hooks) if each]


def without_fused_rnn(run: Callable[[], Any]) -> Any:
    """Run a recurrent layer as its matrix products, and not as one opaque kernel."""
    mkldnn, cudnn = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        return run()
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)
        torch._C._set_cudnn_enabled(cudnn)


@contextlib.contextmanager
def no_autocast() -> Iterator[None]:
    with torch._C._DisableAutocast():
        yield


def registries(module: nn.Module) -> tuple[Any, Any, Any, set[str]]:
    """Return a module's own parameters, buffers and children, and its buffers that are not saved."""
    return module._parameters, module._buffers, module._modules, module._non_persistent_buffers_set


def script_attributes(module: nn.Module) -> list[str]:
    """Name the state that a TorchScript module keeps outside its `__dict__`."""
    module = vars(module).get("_actual_script_module", module)
    kind = vars(module).get("_concrete_type")
    own = [*module._parameters.keys(), *module._buffers.keys()]
    return list(dict.fromkeys([*own, *(kind.get_attributes() if kind else ())]))
