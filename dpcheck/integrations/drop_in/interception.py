"""Puts the tape between the loop and torch, for as long as the loop holds a private batch."""

import abc
import builtins
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpcheck.diagnostics.stacks import caller_at
from dpcheck.integrations.drop_in.entries import (
    Delivery,
    Entry,
    Given,
    Made,
    ancestors,
    leaves_of,
    map_leaves,
)
from dpcheck.integrations.drop_in.sizes import Followed, following, plain
from dpcheck.integrations.drop_in.state import CallState
from dpcheck.integrations.drop_in.tape import Tape, caller
from dpcheck.tracing import torch_internals
from dpcheck.tracing.patching import replaced
from dpcheck.tracing.torch_internals import storage_of, version_of
from dpcheck.watching.process.session import is_own_code_running
from dpcheck_engine._base.nested import tensors_in

_SIZES = {"shape", "size", "numel", "nelement", "__len__"}
# These are the same for any batch. Any other result that is no tensor counts as data.
_PUBLIC = {"dtype", "device", "layout", "requires_grad", "grad_fn", "type", "element_size", "itemsize"}
_PUBLIC |= {"retain_grad", "get_device", "names", "_version", "_base", "__hash__"}
_PUBLIC |= {f"is_{kind}" for kind in ("leaf", "cuda", "cpu", "mps", "meta", "sparse", "nested", "quantized")}
_PUBLIC |= {"is_floating_point", "is_complex", "is_inference"}
_RANKS = {"dim", "ndim", "ndimension"}
_WRITES = {"__setitem__", "register_hook"}
_WRITES |= {
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "floordiv", "mod", "and", "or")
}
_DRAWS = ("rand", "normal", "uniform", "bernoulli", "multinomial", "exponential", "poisson", "cauchy")
_real_len = len


@functools.lru_cache(maxsize=4096)
def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        return attribute if name == "__get__" else f"set {attribute}"
    return "autograd.grad" if function is torch.autograd.grad else name


def is_draw(name: str) -> bool:
    return name.startswith(_DRAWS)


def is_in_place(name: str) -> bool:
    return name in _WRITES or name.startswith("set ") or (name.endswith("_") and not name.endswith("__"))


def _written_by(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    in_place = is_in_place(name)
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    return tensors_in(args[:1] or kwargs.get("tensor")) if in_place or kwargs.get("inplace") else []


def version_of_weights(module: nn.Module) -> int:
    return sum(map(version_of, module.parameters()))


@dataclass(eq=False)
class _Saved:
    tensor: Tensor | None


class Interception(TorchFunctionMode, abc.ABC):
    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        self.deliveries: weakref.WeakSet[Delivery] = weakref.WeakSet()
        # How many passes over private loaders are under way.
        self.passes = 0
        self._patches: contextlib.ExitStack | None = None
        self._thread = 0
        self._is_paused = False
        self._call: Entry | None = None
        self._known: dict[int, Any] = {}
        self._state: CallState | None = None
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    @property
    def open(self) -> list[Delivery]:
        return [delivery for delivery in self.deliveries if delivery.is_open]

    def stop_if_idle(self) -> None:
        """For the garbage collector, which may run while torch has the mode off its stack."""
        if not self.passes and not self.open:
            self.update()

    def update(self) -> None:
        """Start or stop, as the loop's batches require."""
        is_needed = bool(self.passes or self.open)
        if self._patches is not None and threading.get_ident() != self._thread:
            return
        if is_needed and self._patches is None:
            self._patches, self._thread = contextlib.ExitStack(), threading.get_ident()
            for owner, name in torch_internals.OPAQUE_CALLS:
                self._patches.enter_context(replaced(owner, name, self._as_one_entry(getattr(owner, name))))
            # The optimizer has imported the compiler, whose kernels no mode would see.
            self._patches.enter_context(torch.compiler.set_stance("force_eager"))
        elif not is_needed and self._patches is not None:
            self._patches.close()
            self._patches = None
            self.tape.turn += 1
        torch_internals.remove_mode(self)
        is_on = self._patches is not None and not self._is_paused
        if is_on:
            torch_internals.push_mode(self)
        vars(builtins)["len"] = self._len if is_on and self._call is None else _real_len

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was, self._is_paused = self._is_paused, True
        self.update()
        try:
            yield
        finally:
            self._is_paused = was
            self.update()

    def end_turn(self) -> None:
        """The loop's own pass is never differentiated, so its activations would outlive the engine's."""
        self.tape.turn += 1
        while self._saved:
            self._saved.pop().tensor = None

    def _len(self, value: Any, /) -> Any:
        """`len` turns any result of `__len__` into a plain integer, so the followed one comes round it."""
        if not isinstance(value, Tensor) or not self._is_listening:
            return _real_len(value)
        return value.shape[0] if self.tape.made(value) else _real_len(value)

    @property
    def _is_listening(self) -> bool:
        is_here = threading.get_ident() == self._thread and torch_internals.is_mode_on(self)
        is_on = self._patches is not None and not self._is_paused and not is_own_code_running()
        return is_here and is_on and self._call is None and not torch.jit.is_tracing()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs, name = kwargs or {}, name_of(func)
        if name in _PUBLIC and not (name == "type" and (args[1:] or kwargs)):
            return func(*args, **kwargs)
        leaves = leaves_of([args, kwargs])
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_followed = any(isinstance(leaf, Followed) for leaf in leaves)
        given, named = map_leaves(plain, (args, kwargs)) if is_followed else (args, kwargs)
        if self._patches is None or self._is_paused or is_own_code_running():
            return func(*given, **named)
        if self._call is not None:
            return self._within_call(self._call, func, name, given, named, leaves)
        tape = self.tape
        holder = next(filter(None, map(tape.holder_of, inputs)), None)
        if name == "backward":
            return self.backward(func, args, kwargs)
        if name in ("grad", "set grad"):
            self.gradient_touched(inputs[0], is_set=name != "grad")
            return func(*given, **named)
        if torch_internals.in_functorch() or torch.jit.is_tracing():
            for delivery in self.open:
                batch = Made(Entry(None, (), None, [], delivery, 0), 0)
                tape.escape(batch, "`torch.func` or a trace runs outside a module")
            return func(*given, **named)
        is_known = holder or is_followed or any(map(tape.made, inputs))
        written = _written_by(name, given, named)
        if written and holder and not tape.is_own(written[0]):
            self.data_written(written, holder)
        if not is_known and inputs and not written and not torch.is_grad_enabled():
            return func(*given, **named)
        if name in _SIZES or name in _RANKS:
            return (
                self._size(func, name, args, kwargs, func(*given, **named))
                if is_known
                else func(*args, **kwargs)
            )
        entry = tape.entry(func, args, kwargs)
        entry.is_random |= is_draw(name)
        result = caller_at(entry.frame)(func, given, named)
        for target in written:
            tape.wrote(entry, target, holder)
        if not written or kwargs.get("out") is not None:
            tape.keep(entry, inputs, result)
        if entry.delivery is None:
            self._note_public(entry, name, inputs, result, is_seeded=kwargs.get("generator") is not None)
        if type(result) in (tuple, list) and tensors_in(result):
            tape.guard_count(entry, _real_len(result))
        elif not written and result is not None and result is not NotImplemented and not tensors_in(result):
            self._escape(entry, name, result)
        return result

    def _note_public(
        self, entry: Entry, name: str, inputs: list[Tensor], result: Any, is_seeded: bool
    ) -> None:
        if is_draw(name) and isinstance(result, Tensor) and not result.requires_grad:
            entry.drawn, entry.is_fixed = result.clone(), is_seeded
        elif name in ("numpy", "__array__"):
            self.tape.forget(inputs[0])

    def _size(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> Any:
        tape, made = self.tape, self.tape.made(args[0] if args else kwargs["input"])
        delivery = made and made.entry.delivery
        if name in _RANKS or name == "__len__":
            tape.guard(tape.entry(func, args, kwargs), result)
        elif made and delivery and not torch.is_grad_enabled() and not delivery.run.model.training:
            # An evaluation on the private loader gets plain numbers for its totals.
            tape.escape(made, "Python reads a size in eval mode")
        else:
            return tape.size_of(func, args, kwargs, result)
        return result

    def _escape(self, entry: Entry, name: str, result: Any) -> None:
        # torch's distributions look at their arguments only to raise errors.
        is_validation = caller().f_globals.get("__name__", "").startswith("torch.distributions")
        if not (is_validation and type(result) is bool):
            what = {"__bool__": "a condition", "__array__": "NumPy"}.get(name, f"`{name.strip('_')}`")
            self.tape.escape(Made(entry, 0), f"{what} reads data", result)

    def _within_call(
        self, call: Entry, func: Any, name: str, args: Any, kwargs: Any, leaves: list[Any]
    ) -> Any:
        holders, holder = self.tape.holders, None
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        for storage in map(storage_of, inputs):
            if found := holders.get(storage):
                holder = found
                if self._known.get(id(storage)) is not found:
                    call.flaw, call.delivery = "unseen" if found.is_open else "stale", call.delivery or found
        for leaf in leaves:
            if isinstance(leaf, Followed):
                # The replay makes an attribute anew only if a module's call has set it.
                made = ancestors([leaf.made.entry])
                setters = [entry for entry in made if entry.target is getattr]
                call.parents += setters
                call.flaw = call.flaw or ("" if setters else "unseen")
            elif isinstance(leaf, Tensor) and id(storage_of(leaf)) not in self._known:
                self._note_unpassed(call, leaf)
        written = _written_by(name, args, kwargs)
        for tensor in written if self._state else ():
            self._state.before_write(tensor)  # type: ignore[union-attr]
        result = func(*args, **kwargs)
        if holder:
            shared = [storage_of(tensor) for tensor in inputs]
            fresh = [
                s for s in map(storage_of, tensors_in(result)) if not any(s is other for other in shared)
            ]
            for storage in (*fresh, *map(storage_of, written)):
                holders[storage] = self._known[id(storage)] = holder
        return result

    def _note_unpassed(self, call: Entry, tensor: Tensor) -> None:
        """A module reads a tensor that it was not given, and that the replay will find as it is now."""
        if (made := self.tape.made(tensor)) and made.entry.target is not getattr:
            self.tape.fix_draws(made)
            if made.entry.delivery:
                call.flaw = call.flaw or "unseen"

    def _as_one_entry(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(target: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if torch.compiler.is_compiling() or not self._is_listening:
                return original(target, *args, **kwargs)
            with torch_internals.without_modes():
                entry, inputs = self.tape.entry(target, args, kwargs), tensors_in(args, kwargs)
                given, named = map_leaves(plain, (args, kwargs)) if entry.delivery else (args, kwargs)
                holders = {id(storage_of(tensor)): self.tape.holder_of(tensor) for tensor in inputs}
                versions = list(map(version_of, inputs))
                is_recorded = entry.with_gradients or entry.parents or entry.flaw
                state = self._state_of(entry) if is_recorded and isinstance(target, nn.Module) else None
            run = entry.delivery and entry.delivery.run
            compute = functools.partial(original, target, *given, **named)
            if (result := run.serve(entry, state, inputs, compute) if run and state else None) is None:
                self._call, self._known, self._state = entry, holders, state
                vars(builtins)["len"] = _real_len
                try:
                    with self._saving(entry, holds_data=any(holders.values())):
                        result = compute()
                finally:
                    self._call, self._known, self._state = None, {}, None
                    self.update()
                    with torch_internals.without_modes():
                        if state:
                            state.finish()
            with torch_internals.without_modes():
                for tensor, version in zip(inputs, versions, strict=True):
                    if version_of(tensor) != version:
                        self.tape.wrote(entry, tensor, next(filter(None, holders.values()), None))
                if run:
                    run.note_result(entry, result)
                if is_recorded or entry.flaw:
                    result = self._finish_call(entry, inputs, result, state)
            return result

        return call

    def _state_of(self, entry: Entry) -> CallState | None:
        module, delivery = entry.target, entry.delivery
        entry.modes = tuple(part.training for part in module.modules())
        entry.version = version_of_weights(module)
        delivery = delivery if delivery and delivery.is_open else next(iter(self.open), None)
        if delivery is None or any(map(nn.parameter.is_lazy, module.parameters())):
            return None
        given = (leaf.value for leaf in leaves_of(entry.arguments) if isinstance(leaf, Given))
        state = CallState(
            module, [value for value in given if not isinstance(value, Tensor)], self.tape.changed
        )
        delivery.calls.append((entry, state))
        return state

    def _saving(self, entry: Entry, *, holds_data: bool) -> contextlib.AbstractContextManager[Any]:
        if not (holds_data and entry.with_gradients and entry.delivery and entry.delivery.is_open):
            return contextlib.nullcontext()

        def pack(tensor: Tensor) -> _Saved:
            with torch_internals.without_modes():
                self._saved.add(saved := _Saved(tensor.detach()))
            return saved

        def unpack(saved: _Saved) -> Tensor:
            if saved.tensor is None:
                raise RuntimeError("this backward pass goes through a forward pass from before the last step")
            return saved.tensor

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _finish_call(self, entry: Entry, inputs: list[Tensor], result: Any, state: CallState | None) -> Any:
        tape, module = self.tape, entry.target
        # A result may be a view of the module's own state, which no entry makes anew.
        own = [*module.parameters(), *module.buffers()] if isinstance(module, nn.Module) else []
        views = own if any(torch_internals.base_of(t) is not None for t in tensors_in(result)) else []
        tape.keep(entry, [*inputs, *views], result)

        def read(part: nn.Module, name: str, value: Any) -> Any:
            arguments: Any = (Given(part), name), {}
            reading = Entry(getattr, arguments, entry.frame, [entry], entry.delivery, entry.turn)
            if isinstance(value, Tensor) and not tape.made(value):
                tape.keep(reading, inputs, value)
            return following(plain(value), Made(reading, 0), tape) if entry.delivery else value

        if state:
            state.follow(read, hides=entry.delivery is not None)
        if entry.delivery is None or not entry.delivery.is_open or isinstance(result, Tensor):
            return result
        leaves = leaves_of(result)
        if any(type(leaf) in (bool, str) or type(leaf).__module__ == "numpy" for leaf in leaves):
            tape.escape(Made(entry, 0), "a module returns something that is no tensor or number")
        if not any(type(leaf) in (int, float) for leaf in leaves):
            return result
        positions = iter(range(_real_len(leaves)))
        return map_leaves(lambda leaf: following(leaf, Made(entry, next(positions)), tape), result)

    @abc.abstractmethod
    def backward(self, func: Any, args: Any, kwargs: Any) -> None: ...

    @abc.abstractmethod
    def gradient_touched(self, tensor: Tensor, *, is_set: bool) -> None: ...

    @abc.abstractmethod
    def data_written(self, targets: list[Tensor], holder: Delivery) -> None:
        """Data is about to be written into tensors from outside the tape."""
