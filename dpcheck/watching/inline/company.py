"""The experiment that tells whether a record's gradient depends on the others in its batch.

A few records fill batches in two ways: each by itself, repeated, and all together, in every rotation. Either
way each record has each place once. So if no record affects another, the gradients add up to the same,
whatever the loss's reduction, the order of the rows, or the random numbers that each place gets.
"""

import builtins
import contextlib
import io
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck.checker.running.gradients import Gradients, gap_between
from dpcheck.checker.running.randomness import FixedDraws
from dpcheck.diagnostics.findings import Place
from dpcheck.tracing.patching import replaced
from dpcheck.tracing.torch_internals import signature_of
from dpcheck_engine._base import generators
from dpcheck_engine._base.internals import no_autocast
from dpcheck_engine._base.nested import children_of, is_array
from dpcheck_engine._base.reach import Reach
from dpcheck_engine._base.snapshot import Snapshot
from dpcheck_engine._base.source import author_of

RECORDS, _SEEDS = 6, 8
# How many times its variance over the seeds the square of a mean difference must be: five standard errors.
_SIGNIFICANT = 25
# Anything larger is a table of data, which is only read.
_MOST_SAVED = 1_000_000


class CannotRepeatError(Exception):
    """Says why the experiment cannot be made."""


def parts_of(value: Any, depth: int = 4) -> list[Any]:
    """Return the tensors, arrays, numbers and lists of numbers in a batch."""
    if isinstance(value, list | tuple) and value and all(type(each) in (int, float) for each in value):
        return [value]
    if isinstance(value, Tensor | int | float) or hasattr(value, "dtype"):
        return (
            [value] if isinstance(value, Tensor | int | float) or is_array(value) or value.shape == () else []
        )
    inner = children_of(value) or getattr(value, "__dict__", {})
    return [part for each in inner.values() for part in parts_of(each, depth - 1)] if depth else []


def numbers_in(value: Any) -> Iterator[Tensor]:
    for part in parts_of(value):
        if isinstance(part, Tensor) and (part.is_nested or part.layout is not torch.strided):
            yield from numbers_in(part.unbind() if part.is_nested else part.to_dense())
        elif isinstance(part, Tensor):
            yield part.detach()
        elif not hasattr(part, "dtype") or part.dtype.kind in "biufc":
            yield torch.tensor(part.copy() if is_array(part) else part)


def _total(value: Any) -> float:
    """Return a sum over the elements that any change to one, or one more of them, would change."""
    tensors = (torch.view_as_real(t) if t.is_complex() else t for t in numbers_in(value))
    return sum(float((t.cpu().double().nan_to_num(7, 8, 9).add(1).sin() + 2).sum()) for t in tensors)


def _differ(one: float, other: float) -> bool:
    return not math.isclose(one, other, rel_tol=1e-11)


class _Pinned(FixedDraws):
    """Leaves the draws for which there is no constant to the seeded generator, whose state shows them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_in_place = signature_of(func).name, signature_of(func).written
        if name.startswith(("randint", "randperm", "multinomial")) or (
            name == "bernoulli" and not is_in_place
        ):
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


def gradient_of(loss: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Gradients:
    with _Pinned(), torch.enable_grad(), no_autocast():
        found = torch.autograd.grad(loss().sum(), leaves, allow_unused=True)
    return Gradients({str(n): each.to_dense() for n, each in enumerate(found) if each is not None})


class Experiment:
    """Runs the script's own code, and puts back whatever `roots` lead to and every random generator."""

    def __init__(self, roots: object, size: int) -> None:
        reach = Reach(nn.Module(), roots)
        if reach.iterators or reach.loose_iterators:
            raise CannotRepeatError("it holds an iterator, which could not be put back")
        reach.tensors = [held for held in reach.tensors if held.live.numel() <= _MOST_SAVED]
        reach.arrays = [held for held in reach.arrays if getattr(held.live, "size", 0) <= _MOST_SAVED]
        self._snapshot, self._held = Snapshot(reach), reach.generators
        self._snapshot.protect_all()
        self._size, self.records = size, list(range(min(size, RECORDS)))
        self._draws: list[Any] = []
        # Some batches had other shapes than others.
        self.pads = False

    def run(self, function: Callable[[list[int]], Any], rows: list[int], seed: int = 0) -> Any:
        devices = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
        every = [*generators.default_generators(devices), *generators.global_generators(), *self._held]
        with (
            generators.secretly_seeded(bytes([seed]), devices, self._held),
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            replaced(torch, "save", lambda *args, **kwargs: None),
            replaced(builtins, "open", _open_to_read),
            replaced(io, "open", _open_to_read),
        ):
            before = list(map(generators.state_of, every))
            try:
                return function(rows)
            finally:
                after = list(map(generators.state_of, every))
                self._draws.append(None if after == before else after)
                self._snapshot.restore()

    def choose_records(self, build: Callable[[list[int]], Any]) -> None:
        """Take the shortest, the longest and some between, of those that the collator accepts."""
        lengths: dict[int, int] = {}

        def measure(rows: list[int]) -> None:
            for row in rows:
                with contextlib.suppress(Exception):
                    lengths[row] = sum(map(Tensor.numel, numbers_in(build([row, row]))))

        self.run(measure, list(range(self._size)))
        order = sorted(filter(lengths.get, lengths), key=lengths.__getitem__)
        if (count := min(len(order), RECORDS)) > 1:
            self.records = [order[n * (len(order) - 1) // (count - 1)] for n in range(count)]

    def packs(self, build: Callable[[list[int]], Any]) -> bool:
        """Tell whether a tensor grows with each copy of a record, without having an axis that counts them."""
        sizes = (2, 3, 4)
        batches = (self.run(build, self.records[-1:] * size) for size in sizes)
        for shapes in zip(*([each.shape for each in numbers_in(batch)] for batch in batches), strict=True):
            axes = list(zip(*shapes, strict=True))
            if sizes not in axes and any(c - b == b - a > 0 for a, b, c in axes):
                return True
        return False

    def _batches(self, size: int) -> Iterator[tuple[bool, list[int]]]:
        """Yield whether the records are together, and the rows."""
        for shift, record in enumerate(self.records):
            yield True, [self.records[(row + shift) % len(self.records)] for row in range(size)]
            yield False, [record] * size

    def rows_differ(self, build: Callable[[list[int]], Any]) -> bool:
        """Tell whether the batches' values show any company. If not, no gradient can."""
        for seed in range(_SEEDS):
            totals, shapes, self._draws = [0.0, 0.0], set(), []
            for is_together, rows in self._batches(self._size):
                batch = self.run(build, rows, seed)
                totals[is_together] += _total(batch)
                shapes.add(tuple(each.shape for each in numbers_in(batch)))
            self.pads = len(shapes) > 1
            if _differ(*totals) or not any(self._draws):
                break
        return _differ(*totals)

    def gap(self, gradient: Callable[[list[int]], Gradients], tolerance: float) -> float:
        """Return by what share company changes the gradient, or zero."""
        once, again = (self.run(gradient, next(self._batches(self._size))[1]) for _ in range(2))
        if not once.is_finite():
            raise CannotRepeatError("the gradient is not finite")
        is_repeatable = gap_between(once, again).worst < tolerance / 10
        total, squares = [Gradients({}), Gradients({})], 0.0
        for seed in range(_SEEDS):
            sums, self._draws = [Gradients({}), Gradients({})], []
            for is_together, rows in self._batches(self._size):
                sums[is_together].accumulate(self.run(gradient, rows, seed))
            if not sums[False].is_finite():
                return math.inf
            gap, is_random = gap_between(*sums), any(self._draws)
            is_aligned = not self.pads and all(each == self._draws[0] for each in self._draws)
            if is_repeatable and (is_aligned or not is_random):
                if gap.worst > tolerance:
                    return gap.overall
                if not is_random:
                    return 0.0
            squares += sums[0].plus(sums[1], -1).length() ** 2
            total = [one.plus(other) for one, other in zip(total, sums, strict=True)]
        # Each record got other random numbers in other company, so only the means can agree.
        mean, gap = total[0].plus(total[1], -1).length() ** 2 / _SEEDS, gap_between(*total)
        is_significant = mean * (_SEEDS - 1) > _SIGNIFICANT * (squares - mean)
        return gap.overall if is_significant and gap.worst > tolerance else 0.0

    def growth(self, gradient: Callable[[list[int]], Gradients]) -> float:
        """Return how many times longer the gradient is with every row twice: 1 for a mean, 2 for a sum."""
        rows = next(self._batches(self._size))[1]
        return self.run(gradient, rows * 2).length() / self.run(gradient, rows).length()

    def lines(self, function: Callable[[list[int]], Any]) -> list[Place]:
        """Return the script's lines whose results show company, in the order in which they end."""
        totals: dict[tuple[str, int], list[float]] = {}

        def enter(frame: Any, event: str, result: Any) -> Any:
            line, known = frame.f_lineno, dict(frame.f_locals)

            def follow(frame: Any, event: str, result: Any) -> Any:
                nonlocal line, known
                new = [v for name, v in frame.f_locals.items() if known.get(name) is not v]
                new += [result] * (event == "return")
                key = frame.f_code.co_filename, line
                totals[key] = totals.pop(key, [0.0, 0.0])
                totals[key][is_together] += sum(map(_total, new))
                line, known = frame.f_lineno, dict(frame.f_locals)
                return follow

            return follow if author_of(frame.f_code.co_filename) == "user" else None

        def traced(rows: list[int]) -> None:
            tracer = sys.gettrace()
            sys.settrace(enter)
            try:
                function(rows)
            finally:
                sys.settrace(tracer)

        try:
            for is_together, rows in self._batches(len(self.records)):  # noqa: B007
                self.run(traced, rows)
        except Exception:
            # The finding stands without its line.
            return []
        return [Place(*line) for line, sums in totals.items() if _differ(*sums)]


_open = open


def _open_to_read(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    """What the script's code writes when it is run again goes nowhere. Other code keeps its files."""
    is_users = not isinstance(file, int) and any(
        author_of(frame.f_code.co_filename) == "user" for frame in (sys._getframe(1), sys._getframe(2))
    )
    if is_users and set(mode) & set("wax"):
        file, mode = os.devnull, mode.replace("x", "w")
    return _open(file, mode, *args, **kwargs)
