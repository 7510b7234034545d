"""Random numbers that stay a sample's own, however its passes are grouped, abandoned or repeated.

A pass that was repeated with fresh numbers would keep only those that let it finish. So a draw is
decided by the sample's position and by how many draws came before it in the pass. That count is kept
as the seed of torch's generator, where a checkpoint saves and restores it, and where any other seed
shows that the loss has set its own.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpcheck_engine._base import generators, internals
from dpcheck_engine._base.internals import aten
from dpcheck_engine._base.nested import tensors_in

_FILLS = {aten.bernoulli_.float, aten.uniform_.default, aten.normal_.default}
_FACTORIES = {aten.rand.default: aten.uniform_, aten.randn.default: aten.normal_}
_LIKE = {aten.rand_like.default: aten.uniform_, aten.randn_like.default: aten.normal_}
# Small draws are made for a block of samples in one call, of up to this many values.
_HOST_BLOCK, _DEVICE_BLOCK = 1 << 15, 1 << 22
_HOST = torch.device("cpu")


class Randomness:
    """The random numbers of one call.

    Python's and NumPy's generators, and any that the loss passes to an op, cannot give each sample
    its own numbers in one pass. Every pass finds them in the same state instead.
    """

    def __init__(self, devices: set[torch.device], held: Sequence[Any]) -> None:
        self._defaults = generators.default_generators(devices)
        defaults = set(map(internals.identity, self._defaults))
        own = [g for g in held if not isinstance(g, torch.Generator) or internals.identity(g) not in defaults]
        self._shared = [_Shared(generator) for generator in (*generators.global_generators(), *own)]
        self._given: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._secret = [0, *_seeds(torch.default_generator.clone_state())]
        self._template_secret = self._secret[1:]
        self._used = False
        self._size = 0
        self._samples: Sequence[int] = ()
        self._counts: dict[int, int] = {}

    @property
    def is_shared_used(self) -> bool:
        return any(shared.used for shared in self._shared)

    def next_batch(self, size: int) -> None:
        self._size = size
        self._secret[0] += 1  # Positions start again in each physical batch.

    @contextlib.contextmanager
    def of_samples(self, samples: Sequence[int]) -> Iterator[None]:
        self._samples, self._counts = samples, {}
        with self._seeded(self._token(0), is_probe=False):
            start = torch.get_rng_state()
            try:
                yield
            finally:
                self._used |= not torch.equal(start, torch.get_rng_state())

    @contextlib.contextmanager
    def of_template(self, variant: int) -> Iterator[None]:
        """Each variant has the same numbers throughout a call, and others in the next call."""
        self._samples, self._counts = (), {}
        with self._seeded(_seed(self._template_secret, variant), is_probe=bool(variant)):
            for index, shared in enumerate(self._shared if variant else ()):
                generators.seed(shared.generator, variant, index)
            yield

    def finish(self, *, keeps_a_draw: bool) -> None:
        """Move on the generators that were used, by an amount that does not show how they were used."""
        if self._used or keeps_a_draw:
            _seeds(torch.default_generator)
        for shared in self._shared:
            if shared.used:
                generators.seed(shared.generator, generators.state_of(shared.generator))
        for generator, _ in self._given.values():
            generator.manual_seed(_seeds(generator)[0])

    def begin(self, args: Any, kwargs: dict[str, Any]) -> Draw | None:
        """Return what a random op is to draw. None where the loss has chosen the generator or its seed."""
        self._used |= bool(self._samples)
        tensors = tensors_in(args)
        device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else _HOST))
        generator = internals.default_generator(device)
        given = given_generator(args, kwargs)
        if given is not None and internals.identity(given) != internals.identity(generator):
            self._given.setdefault(internals.identity(given), (given, given.get_state()))
            return None
        count = self._counts.get(generator.initial_seed())
        if count is None:
            return None
        return Draw(generator, (self._secret, count), self._samples, self._size, self._token(count + 1))

    def _token(self, count: int) -> int:
        token = _seed(self._secret, count, "count", self._samples[0])
        self._counts[token] = count
        return token

    @contextlib.contextmanager
    def _seeded(self, seed: int, *, is_probe: bool) -> Iterator[None]:
        saved = [(generator, generator.get_state()) for generator in self._defaults]
        outside = [(shared, generators.state_of(shared.generator)) for shared in self._shared]
        try:
            for generator, _ in saved:
                generator.manual_seed(seed)
            for shared, before in outside:
                if before != shared.start:
                    generators.set_state(shared.generator, shared.start)
            yield
        finally:
            for generator, state in (*self._given.values(), *saved):
                generator.set_state(state)
            for shared, before in outside:
                if (end := generators.state_of(shared.generator)) != before:
                    generators.set_state(shared.generator, before)
                # A probe with another seed moves them whether or not the loss draws.
                shared.used |= end != shared.start and not is_probe


class _Shared:
    def __init__(self, generator: Any) -> None:
        self.generator, self.start, self.used = generator, generators.state_of(generator), False


class Draw:
    """One random op, for the samples of a pass. Leaving it as a context counts the draw."""

    def __init__(
        self, generator: torch.Generator, key: Any, samples: Sequence[int], size: int, following: int
    ) -> None:
        self._generator, self._key, self._following = generator, key, following
        self._samples, self._size = samples, size

    def __enter__(self) -> Draw:
        return self

    def __exit__(self, *error: Any) -> None:
        self._generator.manual_seed(self._following)

    def seed(self, position: int) -> None:
        """Prepare a plain call of the op for one of the pass's samples."""
        self._generator.manual_seed(_seed(self._key, self._samples[position]))

    def together(self, op: Any, args: Any, kwargs: dict[str, Any], rows: Tensor | None) -> Any:
        """Return the op's result with the samples first, from `rows` of its first argument.

        Return None for an op that must be called for each sample.
        """
        if rows is not None and op in _LIKE:
            kwargs = kwargs | {"memory_format": torch.contiguous_format}
            return self._fill(torch.empty_like(rows, **kwargs), _LIKE[op], (), {})
        if op in _FACTORIES:
            return self._fill(torch.empty([len(self._samples), *args[0]], **kwargs), _FACTORIES[op], (), {})
        if rows is not None and op in _FILLS:
            return self._fill(rows, op, args[1:], kwargs)
        if rows is not None and op is aten.native_dropout.default and args[1] < 1:
            mask = self._fill(
                rows.new_empty(rows.shape, dtype=torch.bool), aten.bernoulli_, (1 - args[1],), {}
            )
            return aten.native_dropout_backward(rows, mask, 1 / (1 - args[1])), mask
        return None

    def _fill(self, rows: Tensor, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        shape = tuple(rows.shape[1:])
        values = _HOST_BLOCK if rows.is_cpu else _DEVICE_BLOCK
        width = max(1, min(self._size, values // max(1, math.prod(shape))))
        done, name = 0, str(op)
        is_dropout = (
            op is aten.bernoulli_.float and rows.is_cpu and rows.dtype is torch.float32 and not kwargs
        )
        # An outer mode may be there to fix the mask.
        op = _bernoulli if is_dropout and not internals.has_dispatch_mode() else op
        for block, members in itertools.groupby(self._samples, lambda sample: sample // width):
            places = [sample % width for sample in members]
            target = rows[done : done + len(places)]
            done += len(places)
            # Samples on different branches must not read the same numbers in different layouts.
            key = (self._key, block, name, shape, rows.dtype)
            if width == 1:
                self._generator.manual_seed(_seed(key))
            else:
                # A seed that could be guessed would show how one more record shifts the block's others.
                generators.seed(self._generator, key)
            if len(places) == width and target.is_contiguous():
                op(target, *args, **kwargs)
            else:
                # Indexing by a list copies it to the device, and waits for all that is queued there.
                run = range(places[0], places[-1] + 1)
                chosen = slice(run.start, run.stop) if places == list(run) else places
                target.copy_(op(rows.new_empty(width, *shape), *args, **kwargs)[chosen])
        return rows


def _bernoulli(target: Tensor, p: float = 0.5) -> Tensor:
    """On a CPU this takes about half the time of `bernoulli_`, which draws 64 bits for each value."""
    return target.uniform_().lt_(p)


def given_generator(args: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)


def _seed(*key: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def _seeds(generator: torch.Generator) -> list[int]:
    return torch.randint(1 << 62, (4,), generator=generator, device=generator.device).tolist()
