"""Carries labels through the tensor ops that the script runs between its module calls."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpcheck.diagnostics.locations import here
from dpcheck.tracing import torch_internals
from dpcheck.watching.loop import Loop
from dpcheck.watching.provenance.flow import tensors_among
from dpcheck.watching.provenance.labels import GENERATED, NOTHING, Cut, Sample, note_used
from dpcheck.watching.state.writes import How

_SIZES = {"__len__", "size", "shape", "numel", "nelement"}
_PASSIVE = {
    *("backward", "dim", "ndim", "dtype", "device", "requires_grad", "grad", "grad_fn", "is_leaf", "layout"),
    *("is_sparse", "is_cuda", "is_floating_point", "is_complex", "stride", "untyped_storage", "__hash__"),
    *("retain_grad", "share_memory_", "detach_", "_set_grad_enabled", "__repr__", "__format__", "__bool__"),
}
_NUMBERS = {"item", "__float__"}
_CUTS = {"__getitem__", "index_select", "split", "chunk", "narrow", "tensor_split"}
_RANDOM = {"randn", "rand", "normal", "randn_like", "rand_like"}
_READS_FIRST_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "floordiv", "mod")}
_COPIES = {"copy_", "_foreach_copy_", "set data", "__setitem__"}
_REPLACES = {
    *(_COPIES - {"__setitem__"}),
    *("set grad", "zero_", "_foreach_zero_", "fill_", "uniform_", "normal_", "constant_", "kaiming_uniform_"),
}


@functools.lru_cache(maxsize=4096)
def _classify(function: Any) -> tuple[str, str]:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        name = attribute if name == "__get__" else f"set {attribute}"
    if name in _SIZES:
        return name, "size"
    if name in ("requires_grad_", "set requires_grad"):
        return name, "toggle"
    # `torch.autograd.grad` computes, unlike the attribute of that name.
    if name in _PASSIVE and function is not torch.autograd.grad:
        return name, "passive"
    if name in ("tolist", "numpy", "__array__"):
        return name, "escape"
    if name in _REPLACES or name in _COPIES or name in _AUGMENTED or (name[-1:] == "_" != name[-2:-1]):
        return name, "write"
    if name.endswith("_like") or name.startswith("new_"):
        return name, "factory"
    return name, "hook" if name == "register_hook" else "cut" if name in _CUTS else "op"


def _takes_rows(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name != "__getitem__":
        position = 1 if name in ("index_select", "narrow") else 2
        return (args[position] if len(args) > position else kwargs.get("dim", 0)) == 0
    index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    if isinstance(index, slice):
        return index.start is not None or index.stop is not None or index.step is not None
    return isinstance(index, list | range) or getattr(index, "ndim", 0) == 1


def _span(source: Tensor, part: Tensor) -> range | None:
    """Return which rows of `source` a view is, if they follow one another."""
    if source.layout is not torch.strided or source.is_nested or not source.dim() or not source.stride(0):
        return None
    if (
        torch_internals.storage_of(part) is not torch_internals.storage_of(source)
        or part.stride() != source.stride()
    ):
        return None
    start = int(part.storage_offset() - source.storage_offset()) // source.stride(0)
    return range(start, start + len(part))


def install(loop: Loop) -> None:
    mode = TensorOps(loop)
    loop.session.blinded = mode.blinded
    torch_internals.push_mode(mode)
    loop.session.patches.undo.callback(torch_internals.remove_mode, mode)
    loop.session.patches.undo.enter_context(torch_internals.backward_in_this_thread())


class TensorOps(TorchFunctionMode):
    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self._loop, self._session, self._flow = loop, loop.session, loop.flow

    @contextlib.contextmanager
    def blinded(self) -> Iterator[None]:
        """Get out of the way: some of torch's kernels are chosen by whether any mode is active."""
        self._session.thread.blind += 1
        popped = torch_internals.pop_if_on_top(self)
        try:
            with self._session.while_blind():
                yield
        finally:
            self._session.thread.blind -= 1
            if popped:
                torch_internals.push_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name, kind = _classify(func)
        if kind == "passive" or not self._loop.is_following():
            return func(*args, **kwargs)
        if kind == "hook":
            return func(*self._loop.writes.with_hook_watched(args), **kwargs)
        if kind == "write" or kwargs.get("out") is not None:
            return self._write(func, name, args, kwargs)
        result = func(*args, **kwargs)
        try:
            self._follow(func, name, kind, args, kwargs, result)
        except Exception as error:
            self._session.failed(error)
        return result

    def _follow(self, func: Any, name: str, kind: str, args: Any, kwargs: Any, result: Any) -> None:
        loop, inputs = self._loop, tensors_among([*args, *kwargs.values()])
        if kind == "size":
            loop.tape.note_size_read()
            return
        if kind == "toggle":
            if isinstance(inputs[0], nn.Parameter):
                loop.history.note(inputs[0], "toggled")
            else:
                loop.tape.add_op(func, args, kwargs, result, inputs[:1])
            return
        labels = (
            NOTHING
            if kind == "factory"
            else self._flow.labels(*inputs[: 1 if name in _READS_FIRST_ONLY else None])
        )
        if name in _RANDOM:
            labels |= {GENERATED}
        has_sample = any(isinstance(label, Sample) for label in labels)
        if labels and (kind == "escape" or name in _NUMBERS):
            loop.samples.note_taken(labels)
        if kind == "escape":
            note_used(labels)
            for label in labels:
                if isinstance(label, Sample):
                    label.escaped = True
                    if loop.models.wrapped and inputs[0].dim():
                        with self._session.observing(may_raise=False):
                            loop.mixing.note_escape(label, inputs[0])
            return
        outputs = tensors_among([result])
        if inputs and isinstance(inputs[0], nn.Parameter):
            self._flow.note_parameter(inputs[0])
        elif (
            kind == "cut"
            and not has_sample
            and not inputs[0].requires_grad
            and _takes_rows(name, args, kwargs)
        ):
            kept, site = frozenset(label for label in labels if not isinstance(label, Cut)), here()
            for output in outputs:
                cut = Cut(source=weakref.ref(inputs[0]), site=site, span=_span(inputs[0], output))
                self._flow.mark_only(output, kept | {cut})
            return
        if labels:
            self._flow.spread(inputs, labels, outputs)
        loop.tape.add_op(func, args, kwargs, result, outputs)

    def _write(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        written = next(
            (w for w in (kwargs.get("out"), *args[:1], kwargs.get("tensor")) if w is not None), None
        )
        targets, changes, entry = tensors_among([written]), [], None
        with self._session.observing():
            own = set(map(id, targets))
            labels = self._flow.labels(
                *(t for t in tensors_among([*args, *kwargs.values()]) if id(t) not in own)
            )
            if name == "set grad":
                changes = [self._loop.writes.before_new_gradient(targets[0])]
            elif name != "set data" or args[0] is not args[1]:
                how: How = "copy" if name in _COPIES else "reset" if name in _REPLACES else "edit"
                changes = [self._loop.writes.before(target, labels, how) for target in targets]
            if not name.startswith("set "):
                entry = self._loop.tape.prepare_write(func, args, kwargs, targets)
        result = func(*args, **kwargs)
        with self._session.observing():
            for target, change in zip(targets, changes, strict=False):
                if name != "set grad":
                    self._flow.mark(
                        target, change.labels, replace=name in _REPLACES and _fills_storage(target)
                    )
                self._loop.writes.after(change)
            self._loop.tape.finish_write(entry, targets)
        return result


def _fills_storage(tensor: Tensor) -> bool:
    storage = torch_internals.storage_of(tensor)
    return not isinstance(storage, torch.UntypedStorage) or tensor.nbytes >= storage.nbytes()
