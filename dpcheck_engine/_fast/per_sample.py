"""A tensor that looks like one sample's, and holds a value for every sample of a group.

The invariant behind isolation: `rows` lies in memory of its own that is cut into equal blocks, one
for each sample in order, and a view never leaves its block.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from dpcheck_engine._base import fast_internals, internals
from dpcheck_engine._fast.parts import ALL, Dense, Part, written_out

Strides = tuple[int, ...]


class Stop(BaseException):
    """Ends a vectorised pass. It is no `Exception`, so that a loss's own handlers let it by.

    Attributes:
        groups: The positions of the samples that can try again together. None where each sample's own pass
            would stop here too.
        is_branch: Whether the samples differ in a value, where the other reason to part them is an error.
        is_continuous: Whether that value is a real number which few of them share.
    """

    def __init__(
        self,
        cause: str,
        groups: list[list[int]] | None = None,
        is_branch: bool = False,
        is_continuous: bool = False,
    ) -> None:
        super().__init__(cause)
        self.groups, self.is_branch, self.is_continuous = groups, is_branch, is_continuous


def summary(error: BaseException) -> str:
    message = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__} ({message})"


class PerSample(Tensor):
    rows: Tensor
    group: Group

    __torch_function__ = internals.no_function_override

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "this tensor was kept from inside loss_fn, where it stood for several samples at once. "
            "Keep `.item()` or `.tolist()` of it instead, or read `.losses` of the result."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.group.running:
            self.group.stop("a tensor that depends on the sample is printed")
        return f"PerSample(shape={tuple(self.shape)}, dtype={self.dtype}, samples={self.group.size})"

    def alone(self, index: int) -> Tensor:
        """Return one sample's values on its own block of memory, beyond which no kernel can reach."""
        rows = self.rows
        memory = rows.untyped_storage()
        block = memory.nbytes() // len(rows)
        own = memory[index * block : (index + 1) * block]
        return rows.new_empty(0).set_(own, rows.storage_offset(), rows.shape[1:], rows.stride()[1:])

    def example(self) -> Tensor:
        """Return a plain tensor of this shape, dtype and layout, with values that an op accepts."""
        return self.alone(0)

    def with_strides(self, strides: Strides) -> PerSample:
        """Return a new result as laid out with these strides. This tensor must not be used again."""
        if strides == self.stride():
            return self
        group, rows = self.group, _laid_out(self.rows, strides)
        if self.rows.untyped_storage() in group.borrowed:
            group.borrow(rows)
        return group.wrap(rows)


class _Pending(PerSample):
    """A tensor that has a layout before it has memory."""

    _rows: Tensor | None = None

    @property
    def is_computed(self) -> bool:
        return self._rows is not None

    def example(self) -> Tensor:
        if self.is_computed:
            return super().example()
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device=self.device).zero_()

    def with_strides(self, strides: Strides) -> PerSample:
        if strides == self.stride():
            return self
        made = fast_internals.hollow(type(self), self.shape, strides, None, self)
        vars(made).update(vars(self), _rows=None)
        return made

    def _given_memory(self, rows: Tensor) -> Tensor:
        return _laid_out(self.group.fresh(rows).rows, self.stride())


class Lazy(_Pending):
    """Values that are computed when first read. Until then, a rule may compute any samples' anew."""

    compute: Callable[[slice], Tensor]
    # Empty until it or an alias is read.
    memory: list[Tensor]

    @property
    def is_computed(self) -> bool:
        return bool(self.memory)

    def with_strides(self, strides: Strides) -> PerSample:
        made: Any = super().with_strides(strides)
        made.memory = self.memory if made is self else []
        return made

    def alias(self) -> Lazy:
        made = fast_internals.hollow(Lazy, self.shape, self.stride(), None, self)
        vars(made).update(vars(self))
        return made

    @property
    def rows(self) -> Tensor:
        if not self.memory:
            self.memory.append(self._given_memory(self.compute(ALL)))
        return self.memory[0] if self._rows is None else self._rows

    @rows.setter
    def rows(self, rows: Tensor) -> None:
        self._rows = rows


class Deferred(_Pending):
    """A gradient kept as `parts` plus a `common` tensor. Any op without a rule for that writes it out."""

    parts: list[Part]
    common: Tensor | None

    @property
    def rows(self) -> Tensor:  # type: ignore[override]
        if self._rows is None:
            rows = written_out(self.parts, self.shape, self.dtype)
            rows = rows if self.common is None else rows + self.common
            self._rows = self._given_memory(rows)
            self.group.borrow(self._rows)  # A write into this copy would miss the parts.
        return self._rows

    def writable(self) -> PerSample:
        """Return a view that may be written, and read from its memory from now on."""
        self._rows = self._given_memory(self.rows.clone())
        self.parts, self.common = [Dense(self._rows)], None
        return self.group.wrap(self._rows)


class Group:
    """The samples of one vectorised pass.

    Attributes:
        stopped: The first `Stop`, in case the loss or TorchScript catches it on its way out.
        postpones_reads: Whether a number that differs between samples stops the pass only when it is used.
        postponed: The `Stop` for the first such number.
        running: Whether the pass is still under way.
        in_backward: Whether the engine's own backward pass has begun.
        borrowed: Memory that a deferred gradient still reads, which nothing may overwrite.
        in_cross_entropy: Whether that function is running, whose log-probabilities only autograd gets.
        unshared: The memory of such log-probabilities.
    """

    def __init__(self, size: int, *, postpones_reads: bool = False) -> None:
        self.size, self.postpones_reads = size, postpones_reads
        self.postponed: Stop | None = None
        self.stopped: Stop | None = None
        self.running = True
        self.in_backward = False
        self.borrowed: weakref.WeakSet[Any] = weakref.WeakSet()
        self.in_cross_entropy = False
        self.unshared: weakref.WeakSet[Any] = weakref.WeakSet()

    def stop(self, cause: str, *how: Any) -> NoReturn:
        self.stopped = self.stopped or Stop(cause, *how)
        raise self.stopped

    def halve(self, cause: str) -> NoReturn:
        """Stop for an error that one sample may have caused, so that the others can go on without it."""
        positions, half = list(range(self.size)), self.size // 2
        self.stop(cause, [positions[half:], positions[:half]] if half else None)

    def agree(self, keys: Sequence[Hashable], cause: str, *, continuous: bool = False) -> None:
        """Go on where every sample has the same key, and else ask for one pass for each key."""
        groups: dict[Hashable, list[int]] = {}
        for index, key in enumerate(keys):
            groups.setdefault(key, []).append(index)
        if len(groups) > 1:
            self.stop(cause, list(groups.values()), True, continuous and len(groups) > self.size / 2)

    def rows(self, tensor: Tensor) -> Tensor:
        """Return any tensor's values with the samples first."""
        return tensor.rows if isinstance(tensor, PerSample) else tensor.expand(self.size, *tensor.shape)

    def folded(self, tensor: Tensor) -> Tensor:
        """Return the values with the samples merged into the tensor's own first axis."""
        return self.rows(tensor).flatten(0, 1)

    def unfolded(self, tensor: Tensor) -> PerSample:
        count, *rest = tensor.shape
        return self.fresh(tensor.view(self.size, count // self.size, *rest))

    def fresh(self, rows: Tensor) -> PerSample:
        """Wrap an op's new result, copying it where its layout would break the invariant."""
        if rows.layout != torch.strided or rows.is_quantized:
            self.stop("a sparse or quantised tensor depends on the sample")
        count = rows.numel()
        if (
            rows.untyped_storage().nbytes() != count * rows.itemsize
            or (rows.stride(0) * self.size != count and self.size > 1)
            or rows.is_conj()
            or rows.is_neg()
        ):
            rows = rows.new_empty(rows.shape).copy_(rows)
        return self.wrap(rows)

    def wrap(self, rows: Tensor) -> PerSample:
        made = fast_internals.hollow(
            PerSample, rows.shape[1:], rows.stride()[1:], int(rows.storage_offset()), rows
        )
        made.rows, made.group = rows, self
        return made

    def spread(self, first: Tensor) -> Tensor:
        """From a view of the first sample's block, return the same view of every block."""
        block = first.untyped_storage().nbytes() // first.itemsize // self.size
        return first.as_strided((self.size, *first.shape), (block, *first.stride()))

    @property
    def defers(self) -> bool:
        """Whether an op now computes a gradient. Code that a checkpoint runs again has grad mode on."""
        return self.in_backward and not torch.is_grad_enabled()

    def defer(
        self, parts: list[Part], shape: Sequence[int], like: Any, common: Tensor | None = None
    ) -> Deferred:
        made = fast_internals.hollow(Deferred, shape, None, None, like)
        made.parts, made.common, made.group = parts, common, self
        return made

    def lazily(self, compute: Callable[[slice], Tensor], like: Any) -> Lazy:
        made = fast_internals.hollow(Lazy, like.shape, None, None, like)
        made.compute, made.memory, made.group = compute, [], self
        return made

    def borrow(self, *tensors: Tensor) -> None:
        self.borrowed.update(tensor.untyped_storage() for tensor in tensors)


def _laid_out(rows: Tensor, strides: Strides) -> Tensor:
    """Return rows that fill their memory, with these strides within each sample's block."""
    size, *shape = rows.shape
    axes = list(zip(shape, rows.stride()[1:], strides, strict=True))
    if not rows.numel() or all(length == 1 or now == wanted for length, now, wanted in axes):
        return rows.as_strided(rows.shape, (rows.stride(0), *strides))
    block = 1 + sum((length - 1) * wanted for length, _, wanted in axes)
    # Gaps between the values would hold whatever the allocator left there.
    allocate = rows.new_empty if size * block == rows.numel() else rows.new_zeros
    moved = allocate(size * block).as_strided(rows.shape, (block, *strides))
    distinct = (slice(None), *(slice(None) if wanted else slice(1) for wanted in strides))
    moved[distinct].copy_(rows[distinct])
    return moved
