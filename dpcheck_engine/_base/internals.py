"""The private torch APIs that every pass uses."""

import contextlib
import ctypes
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

DYNAMO = "torch._dynamo"
aten = torch.ops.aten
no_function_modes = torch._C.DisableTorchFunction
no_function_override: Any = torch._C._disabled_torch_function_impl
no_dispatch_modes = torch._C._DisableTorchDispatch
flatten_rnn_weights = torch._cudnn_rnn_flatten_weight

# These reach a tensor's memory without an op.
UNSEEN_WRITES = ("numpy", "__array__", "__dlpack__", "apply_", "map_", "map2_")
# Their schemas do not declare that they update the running statistics (arguments 3 and 4).
_BATCH_NORMS = {aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm}
# Their schemas do not declare that they return views.
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
# A random op draws nothing where one of these arguments is zero or False.
_SWITCHES = {"dropout_p", "dropout", "train", "training"}
# Where the state of a host generator keeps the Mersenne Twister's 624 words, each padded to 8 bytes.
TWISTER = slice(24, 24 + 624 * 8)
_MODE_FLAGS = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)
_BATCHING_KEYS = ("FuncTorchBatched", "FuncTorchBatchedDecomposition", "FuncTorchVmapMode")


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
    reads_values: bool = False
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
        reads_values=not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
            op.tags
        ),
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


def bytes_of(state: Tensor) -> bytes:
    """Return a generator's state as bytes, with no need of NumPy."""
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def is_cond(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator) and func.name() == "cond"


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that a call changes in place."""
    if getattr(op, "overloadpacket", None) in _BATCH_NORMS:
        return list(args[3:5]) if args[5] else []
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in facts_of(op).writes]


def is_borrowed(tensor: Tensor) -> bool:
    """Tell whether a tensor's memory belongs to something else, as to a NumPy array."""
    return tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


@contextlib.contextmanager
def modes_kept() -> Iterator[None]:
    """Leave the modes that a block entered, even where an interrupt has cut their own exit short."""
    dispatch, function = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    flags = {name: value for name in _MODE_FLAGS if (value := vars(_python_dispatch).get(name)) is not None}
    try:
        yield
    except BaseException:
        while torch._C._len_torch_dispatch_stack() > dispatch:
            _python_dispatch._pop_mode()
        while torch._C._len_torch_function_stack() > function:
            torch._C._pop_torch_function_stack()
        vars(_python_dispatch).update(flags)
        if tell_dynamo := getattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals", None):
            tell_dynamo(flags[_MODE_FLAGS[-1]])
        raise


def has_dispatch_mode() -> bool:
    """Tell whether another mode will see the ops that are called now."""
    return torch._C._len_torch_dispatch_stack() > 0


def memory_of(tensor: Tensor) -> int:
    """Identify the memory that a tensor shares with its views, for as long as one of them lives."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def run_backward(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor], *, keep_graph: bool
) -> Any:
    """Return the gradients of `inputs`; where there are none, accumulate into every leaf's `.grad`.

    Unlike `torch.autograd.grad`, this leaves function modes on for code that a checkpoint runs again.
    """
    return _engine_run_backward(
        tuple(outputs), tuple(seeds), keep_graph, False, tuple(inputs), True, accumulate_grad=not inputs
    )


def needs_plain_backward(node: Any) -> bool:
    """Tell whether a custom Function may refuse a backward pass that names its inputs, as checkpoints do."""
    backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
    code = getattr(backward and inspect.unwrap(backward), "__code__", None)
    return "Checkpoint" in type(node).__name__ or "_is_checkpoint_valid" in getattr(code, "co_names", ())


def gradient_hooks(tensors: Iterable[Tensor]) -> list[dict[int, Any]]:
    """Return the live tables of the hooks that are registered on tensors, where they hold any."""
    with no_function_modes():
        return [each for t in tensors for each in (t._backward_hooks, t._post_accumulate_grad_hooks) if each]


def products_are_exact(backend: Any, kernels: str = "matmul") -> bool:
    """Tell whether `torch.backends.cuda` or `.mkldnn` computes float32 products in float32."""
    own = getattr(getattr(backend, kernels, None), "fp32_precision", None)
    # Before torch 2.9 there is one setting for all backends.
    return own in ("none", "ieee") if own else torch.get_float32_matmul_precision() == "highest"


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Compute float32 products in float32, where the user has allowed TF32 or bfloat16."""
    backends: tuple[Any, ...] = torch.backends.cuda, torch.backends.mkldnn
    with contextlib.ExitStack() as undo:
        for backend in itertools.filterfalse(products_are_exact, backends):
            # Where both settings exist, reading the old one raises once a user has set the new one.
            if before := getattr(getattr(backend, "matmul", None), "fp32_precision", None):
                undo.callback(_restore_precision, backend.matmul, before)
                backend.matmul.fp32_precision = "ieee"
            else:
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
        yield


def _restore_precision(matmul: Any, before: str) -> None:
    """A value that was inherited reads as one that was set, and must go on following its parent."""
    matmul.fp32_precision = "none"
    if matmul.fp32_precision != before:
        matmul.fp32_precision = before


@contextlib.contextmanager
def switched_off(library: Literal["cudnn", "mkldnn"]) -> Iterator[None]:
    """The public `flags` would also reset the library's other settings."""
    before, switch = getattr(torch.backends, library).enabled, getattr(torch._C, f"_set_{library}_enabled")
    try:
        switch(False)
        yield
    finally:
        switch(before)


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
