"""Pads records to a few fixed lengths, so that text of many lengths takes few passes.

A record's padding depends on that record and on trials with a made-up one, never on another record. A trial
that is wrong therefore costs exactness and no privacy.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.overrides import TorchFunctionMode

from dpcheck_engine._base import internals
from dpcheck_engine._base.batch import Batch, joined
from dpcheck_engine._base.internals import aten
from dpcheck_engine._base.nested import tensors_in
from dpcheck_engine._base.padding import Padding
from dpcheck_engine._base.sketch import sketch
from dpcheck_engine._base.snapshot import identical
from dpcheck_engine._base.source import warn
from dpcheck_engine._core.backward import gradients
from dpcheck_engine._core.problem import Problem
from dpcheck_engine._core.taint import Taint
from dpcheck_engine._core.terms import Terms

LENGTHS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
# In a batch of up to this size, a pass for these lengths costs more than the padding that it spares.
_SMALL_BATCH, _MINOR_LENGTHS = 128, (16, 48)
# Up to this length, one trial on a schedule stands for all. It costs more than it saves in every step.
_SHORT, _INTERVAL = 128, 16
# A real record's rounding can flip a ReLU, so it gets this many times the allowance.
_CLEARLY = 10
# For a loss. A gradient gets ten times as much: float32's rounding moves pretrained BERT's by up to 3e-4.
_ROUNDING = 1e-4

# Under autocast, pretrained RoBERTa's gradient moves by a tenth. The pass without it shows what is fainter.
_AUTOCAST_ROUNDING = 0.025
_MOST_FOR_A_RECORD = 0.4

# For each precision: values, and the rounding to allow in them.
_Trial = list[tuple[Tensor, float]]


class Buckets:
    def __init__(self, padding: Padding, limit: int, expected_size: float) -> None:
        self._padding, self._limit = padding, limit
        self._skipped = _MINOR_LENGTHS if min(limit, expected_size) <= _SMALL_BATCH else ()
        # A made-up record that the model takes, if padding leaves the gradients of all such as they were.
        self._example: Batch | None = None
        self._longest_short = 0
        self._tried_on: list[Any] | None = None
        self._has_warned = False

    def regroup(self, step: int, problem: Problem, batches: Iterable[Batch]) -> Iterator[Batch]:
        """A trial that a long record calls for is forgotten after this step, so it decides no later one."""
        padding, values = self._padding, problem.state.python_values()[0]
        if is_due := self._tried_on is None or step % _INTERVAL == 0:
            self._example = self._harmless_example(problem)
        has_changed, self._tried_on = not identical(values, self._tried_on or ()), values
        if (example := self._example) is None:
            return iter(batches)
        unpadded = functools.cache(lambda: _trial(problem, example))

        @functools.cache
        def keeps_loss(length: int) -> bool:
            lengths = [max(length, own) for own in padding.lengths(example)]
            return _agree(unpadded(), _trial(problem, padding.padded(example, lengths)))

        if is_due or has_changed:
            # A model that takes a length takes the shorter ones.
            longest = _SHORT if is_due else self._longest_short
            self._longest_short = next((n for n in reversed(LENGTHS) if n <= longest and keeps_loss(n)), 0)
        spot_checks = [None] * (is_due and not self._has_warned)
        targets = [n for n in LENGTHS if n not in self._skipped or n == self._longest_short]

        def padded(batch: Batch) -> Batch:
            own = padding.lengths(batch)
            wanted = [_next_length(length, targets) for length in own]
            changed = {new for old, new in zip(own, wanted, strict=True) if new != old}
            if not changed or not all(
                keeps_loss(n) if n > _SHORT else n <= self._longest_short for n in changed
            ):
                return batch
            longer = padding.padded(batch, wanted)
            if spot_checks:
                spot_checks.clear()
                self._warn_if_changed(problem, batch, longer)
            return longer

        return joined(map(padded, batches), self._limit) if self._longest_short else iter(batches)

    def _harmless_example(self, problem: Problem) -> Batch | None:
        def agrees(example: Batch, *, negated: bool = False) -> bool | None:
            own = self._padding.lengths(example)
            if not own or not (unpadded := _trial(problem, example, whole=True, negated=negated)):
                return None  # A model may reject some, as for their labels.
            longer = self._padding.padded(example, [_next_length(length + 1) for length in own])
            return _agree(unpadded, _trial(problem, longer, whole=True, negated=negated))

        taken = []
        for example in self._padding.examples:
            if (verdict := agrees(example)) is False:
                return None
            taken += [example] if verdict else []
        # Padding that loses every maximum wins once the embeddings change sign. A mask holds for any weights.
        return taken[0] if taken and agrees(taken[-1], negated=True) is not False else None

    def _warn_if_changed(self, problem: Problem, batch: Batch, longer: Batch) -> None:
        """This reads a record, so it must not decide whether the others are padded."""
        own, padded = (_trial(problem, each, whole=True) for each in (batch, longer))
        lenient = [(values, min(_CLEARLY * rounding, _MOST_FOR_A_RECORD)) for values, rounding in own]
        if own and not _agree(lenient, padded):
            self._has_warned = True
            warn(
                "padding changes a record's gradient, though it changed no made-up record's, so records are "
                "trained as if padded to the next of a few fixed lengths. Epsilon holds. To keep their own "
                "lengths, pass public_record=, a typical record that is public or made up."
            )


def _next_length(length: int, targets: Iterable[int] = LENGTHS) -> int:
    return next((each for each in targets if each >= length), length)


def _trial(problem: Problem, batch: Batch, *, whole: bool = False, negated: bool = False) -> _Trial:
    """Return the first row's loss, or the sketch of its `whole` gradient. Empty where that shows nothing."""
    device = next(iter(problem.parameters.values())).device

    def run(precision: Any, rounding: float) -> _Trial:
        # The model need not accept this length, or made-up values.
        with problem.isolated(), contextlib.suppress(Exception):
            fields = Batch(batch.on(device)).sample(0)
            taint = Taint(problem.state, problem.randomness, fields, synthetic=True)
            taint.following, steady = False, _Steady(negated, rounding)
            seeded = problem.randomness.of_template(0)
            with seeded, internals.exact_products(), precision, steady, taint, Terms(taint):
                loss = problem.loss(batch.build(fields))
                found = gradients([(loss, torch.ones_like(loss))], problem.parameters) if whole else {}
            parts = [sketch(each.to_dense()).real.flatten().cpu() for each in found.values()]
            values = torch.cat(parts or [loss.detach().reshape(1).cpu()]).double()
            return [(values, steady.rounding * (10 if whole else 1))] if 0 < values.norm() < math.inf else []
        return []

    # Autocast's rounding can hide a leak through padding, and its dtype can choose other code. So both count.
    without = _NoAutocast(device)
    exact = run(without, _ROUNDING)
    if not without.was_on:
        return exact
    real = run(contextlib.nullcontext(), _AUTOCAST_ROUNDING if exact else _ROUNDING)
    return real and exact + real


def _agree(one: _Trial, other: _Trial) -> bool:
    return len(one) == len(other) > 0 and all(
        a.shape == b.shape and vector_norm(a - b) < max(first, second) * vector_norm(a)
        for (a, first), (b, second) in zip(one, other, strict=True)
    )


class _NoAutocast(TorchFunctionMode):
    """Switches it off for each call, since the loss may switch it on at any point."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._kind, self.was_on = device.type, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_on |= torch.is_autocast_enabled(self._kind)
        with internals.no_autocast():
            return func(*args, **kwargs or {})


class _Steady(internals.DispatchMode):
    """Dropout keeps every value, as its mask would follow the shape. Notes whether floats are narrow."""

    def __init__(self, negates_embeddings: bool, rounding: float) -> None:
        super().__init__()
        self._negates_embeddings, self.rounding = negates_embeddings, rounding

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.bernoulli_.float:
            return args[0].fill_(1)
        if func is aten.native_dropout.default:
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        result = func(*args, **kwargs or {})
        for tensor in tensors_in(result):
            if tensor.dtype in (torch.float16, torch.bfloat16):
                self.rounding = max(self.rounding, torch.finfo(torch.bfloat16).eps / 2)
        return -result if self._negates_embeddings and func is aten.embedding.default else result
