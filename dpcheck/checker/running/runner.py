"""Runs the user's loss many times, each from the same state, and leaves no trace of it."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dpcheck.checker.running import randomness
from dpcheck.checker.running.gradients import Gradients
from dpcheck.checker.running.heap import hand_back_free_memory
from dpcheck.checker.running.snapshot import FullSnapshot
from dpcheck.checker.subject import LossFunction
from dpcheck.diagnostics.errors import CannotCheckError
from dpcheck.diagnostics.wording import listed
from dpcheck.opacus.wrapping import remove_opacus_hooks
from dpcheck.tracing import torch_internals
from dpcheck.tracing.batches import Batch
from dpcheck.tracing.patching import replaced
from dpcheck.tracing.weightless import running_without_weights
from dpcheck_engine._base.guard import guarded
from dpcheck_engine._base.internals import no_autocast
from dpcheck_engine._base.nested import map_tensors
from dpcheck_engine._base.results import loss_and_extras
from dpcheck_engine._base.sketch import LARGEST_KEPT, sketch
from dpcheck_engine._base.values import same

# A weight this small (LoRA, layer scale, a zeroed head) hides the faults of everything before it.
_NEARLY_ZERO, _NUDGE = 1e-4, 0.05
_LARGE_MODEL = 1 << 23
_NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_BATCHED_RANKS = {torch.conv1d: 3, torch.conv2d: 4, torch.conv3d: 5}


class Runner:
    """`model` is the one that the loss is given, and `root` is the same without any Opacus wrapper."""

    def __init__(
        self, model: nn.Module, root: nn.Module, loss_fn: LossFunction, seed: int | None = None
    ) -> None:
        """One with a `seed` works within another's `borrowed`."""
        self.seed = seed or 0
        # For such a model, a check spares a copy of the weights, and runs fewer samples.
        self.is_large = sum(p.numel() for p in root.parameters() if not p.is_meta) > _LARGE_MODEL
        self.model, self.root, self.loss_fn = model, root, loss_fn
        self.parameters = {name: p for name, p in root.named_parameters() if p.requires_grad}
        self.snapshot = FullSnapshot(
            model, loss_fn, LARGEST_KEPT if self.is_large and seed is None else math.inf
        )
        self._saved = {id(saved.tensor): saved for saved in self.snapshot.tensors}
        self._leaves = [
            saved.tensor
            for saved in self.snapshot.tensors
            if saved.leaf and saved.is_dense and not saved.tensor.is_inference()
        ]
        self.weightless = any(parameter.is_meta for parameter in root.parameters())
        self._narrowest = min((p.element_size() for p in self.parameters.values()), default=4)
        self.wide = self._is_autocast_off = False
        self.uses_torch_randomness = True
        self.uses_foreign_randomness = False
        self._draws: dict[tuple[int, bool, bool], tuple[Batch, randomness.BatchDraws]] = {}
        generator = torch.Generator().manual_seed(0)
        self._nudged = [
            (p, p.detach() + _NUDGE * torch.randn(p.shape, generator=generator, device="cpu").to(p))
            for p in self.parameters.values()
            if p.numel()
            and p.is_floating_point()
            and not p.is_meta
            and max(map(abs, torch.aminmax(p.detach()))) < _NEARLY_ZERO
        ]

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Everything else is used inside this, which gives the user's state back at the end."""
        with (
            randomness.random_state_kept(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch_internals.eager_execution(),
            warnings.catch_warnings(),
            guarded(self.snapshot, beyond_reach=False) if self.is_large else contextlib.nullcontext(),
        ):
            # The model's own warnings would come once for each of many runs.
            warnings.simplefilter("ignore")
            uncopied = [
                (s, sketch(s.alias)) for s in self.snapshot.tensors if s.backup is None and s.is_dense
            ]
            try:
                yield
            finally:
                self.snapshot.restore()
            if names := [
                saved.slot.name for saved, before in uncopied if not same(sketch(saved.alias), before)
            ]:
                raise CannotCheckError(
                    f"the loss has changed {listed(names)} from another thread or from outside torch, which "
                    "a check of so large a model cannot undo. Load the weights again, and remove that write"
                )

    @contextlib.contextmanager
    def in_float64(self) -> Iterator[None]:
        hand_back_free_memory()  # These passes are the check's largest.
        default, self.wide = torch.get_default_dtype(), True
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(default)
            self.wide = False

    @contextlib.contextmanager
    def without_autocast(self) -> Iterator[None]:
        self._is_autocast_off = True
        try:
            with no_autocast(), replaced(torch, "set_autocast_enabled", lambda *args: None):
                yield
        finally:
            self._is_autocast_off = False

    def reset(self) -> None:
        self.snapshot.restore()
        remove_opacus_hooks(self.model)
        if not self.root.training:
            self.model.train()
        for parameter, values in self._nudged:
            parameter.data = values.clone()
        for tensor in self._leaves:
            tensor.grad = None
            if self.wide and tensor.dtype in _NARROW_FLOATS:
                tensor.data = tensor.data.double()
        randomness.seed_everything(self.seed)

    def value_after_reset(self, tensor: Tensor) -> Tensor | None:
        nudged = (values for parameter, values in self._nudged if parameter is tensor)
        if (saved := self._saved.get(id(tensor))) is None:
            return next(nudged, None)
        return next(nudged, saved.alias if saved.backup is None else saved.backup)

    def draws(self, batch: Batch) -> randomness.BatchDraws:
        key = id(batch), self.wide, self._is_autocast_off
        return self._draws.setdefault(key, (batch, randomness.BatchDraws(batch.size)))[1]

    def repeatable(self, batch: Batch) -> bool:
        """Tell whether a sample has had the same randomness alone as in `batch`."""
        return self.draws(batch).repeatable and not self._has_own_foreign_draws(batch)

    def _has_own_foreign_draws(self, batch: Batch) -> bool:
        """Such draws cannot be dealt out. Those that serve a whole batch, as one coin does, need not be."""
        if not self.uses_foreign_randomness:
            return False

        def marks(rows: list[int] | None) -> list[Any]:
            self.reset()
            with self.pinned(batch, rows) as part, randomness.FromOutside() as outside:
                self.loss(part)
            return [randomness.foreign_random_state(self.snapshot.reach.generators), outside.tensors]

        try:
            together = marks(None)
            return not all(same(together, marks([row])) for row in range(batch.size))
        except (Exception, SystemExit):
            return True  # A loss that fails on a sample alone is reported by itself.

    @contextlib.contextmanager
    def pinned(self, batch: Batch, rows: Sequence[int] | None = None) -> Iterator[Batch]:
        """Yield a copy of some rows, with randomness pinned. A batch's first run must be on all of it."""
        mode: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self.uses_torch_randomness:
            mode = randomness.PinnedRandomness(self.draws(batch), range(batch.size) if rows is None else rows)
        with self._copy_of(batch, rows) as part, mode:
            yield part

    @contextlib.contextmanager
    def without_chance(self, batch: Batch, rows: Sequence[int] | None = None) -> Iterator[Batch]:
        """Yield a copy of some rows. Every sample gets the same random numbers."""
        with self._copy_of(batch, rows) as part, randomness.FixedDraws():
            yield part

    @contextlib.contextmanager
    def _copy_of(self, batch: Batch, rows: Sequence[int] | None) -> Iterator[Batch]:
        part = batch.take(rows)
        with contextlib.ExitStack() as modes:
            if self.weightless:
                modes.enter_context(running_without_weights())
            if self.wide:
                part = Batch(map_tensors(_widen, part.data), part.size, part.axes)
                modes.enter_context(_StayWide())
            yield part

    def loss(self, part: Batch) -> Tensor:
        loss, _ = loss_and_extras(self.loss_fn(self.model, part.data))
        if not isinstance(loss, Tensor):
            raise CannotCheckError(f"the loss function returned {type(loss).__name__}, not a tensor")
        if loss.numel() != 1:
            raise CannotCheckError(
                f"the loss has shape {list(loss.shape)}; it must be one number for the batch"
            )
        return loss

    def gradient(self, batch: Batch, rows: Sequence[int] | None = None, *, reset: bool = True) -> Gradients:
        if reset:
            self.reset()
        with torch_internals.reentrant_checkpoints_inlined(), self.pinned(batch, rows) as part:
            return self.gradient_of(self.loss(part))

    def gradient_of(self, loss: Tensor, less: dict[str, Tensor] | None = None) -> Gradients:
        found: Sequence[Tensor | None] = [None] * len(self.parameters)
        if loss.requires_grad and self.parameters:
            found = torch.autograd.grad(loss, list(self.parameters.values()), allow_unused=True)
        own = {n: g.to_dense() for n, g in zip(self.parameters, found, strict=True) if g is not None}
        return Gradients(own | {name: own.get(name, 0) - each for name, each in (less or {}).items()})

    @property
    def has_half_weights(self) -> bool:
        return self._narrowest < 4

    @property
    def rounding(self) -> float:
        """The largest relative gap that rounding alone, with the odd flipped ReLU, is taken to explain."""
        if self.wide:
            return 1e-5
        return {8: 1e-5, 4: 1e-2}.get(self._narrowest, 1e-1)


def _widen(tensor: Tensor) -> Tensor:
    return (
        tensor.detach().double().requires_grad_(tensor.requires_grad)
        if tensor.dtype in _NARROW_FLOATS
        else tensor
    )


class _StayWide(TorchFunctionMode):
    """Turns the model's own casts to narrower floats into casts to float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW_FLOATS else value

        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        args, kwargs = [*map(widen, args)], {name: widen(value) for name, value in (kwargs or {}).items()}
        # Expanded weights, a subclass, need their whole batch.
        if args and set(types) <= {Tensor} and _unfolds_many_images(func, args[0]):
            return torch.cat([func(image, *args[1:], **kwargs) for image in args[0].split(1)])
        return func(*args, **kwargs)


def _unfolds_many_images(func: Any, input: Any) -> bool:
    """In float64, a CPU's convolution unfolds all its images at once, which takes many times their memory."""
    return func in _BATCHED_RANKS and input.is_cpu and input.ndim == _BATCHED_RANKS[func] and len(input) > 1
