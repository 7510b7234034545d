"""Finds paths that the first pass does not take: ones that a counter or a random draw switches on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dpcheck.checker.analysis.runs import Run
from dpcheck.checker.running import randomness
from dpcheck.checker.running.failures import Failure
from dpcheck.checker.running.runner import Runner
from dpcheck.tracing.torch_internals import DispatchMode, Operator

_PASSES_IF_CHEAP, _PASSES, _MOST_PATHS = 40, 3, 3
_CHEAP_OPS = 1500


class OpLog(DispatchMode):
    """Lists each op with what `describe` makes of its arguments and keywords."""

    def __init__(self, describe: Callable[[Any], object]) -> None:
        super().__init__()
        self._describe, self.ops = describe, list[object]()

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.append((func, self._describe([args, kwargs])))
        return func(*args, **(kwargs or {}))


def _zeros(arguments: Any) -> object:
    """A coefficient that warms up from zero switches its term on."""
    return tuple(arg == 0 for arg in arguments[0] if isinstance(arg, float))


def _take_pass(runner: Runner, run: Run, number: int) -> tuple[object, ...] | Failure:
    randomness.seed_everything(number)
    try:
        with runner.pinned(run.batch.take()) as part, OpLog(_zeros) as path:
            runner.loss(part)
    except (Exception, SystemExit) as error:
        return Failure.of(error, run.batch)
    return tuple(path.ops)


@dataclass
class LaterPasses:
    # The passes that run other ops than any before them, from zero: those to check, and how many more.
    numbers: list[int] = field(default_factory=list)
    left_out: int = 0
    # The first pass that raised an error, from one.
    failed: tuple[int, Failure] | None = None


def find_later_passes(runner: Runner, run: Run, *, small: bool) -> LaterPasses:
    draws = any(op.draws and op.name not in ("bernoulli", "native_dropout") for op in run.trace.ops)
    if not (run.writes or draws or runner.uses_foreign_randomness):
        return LaterPasses()
    runner.reset()
    seen: dict[tuple[object, ...], int] = {}
    failed = None
    for number in range(_PASSES_IF_CHEAP if small and len(run.trace.ops) < _CHEAP_OPS else _PASSES):
        if isinstance(path := _take_pass(runner, run, number), Failure):
            failed = failed or (number + 1, path)
        else:
            seen.setdefault(path, number)
    runner.reset()
    # Layers that are skipped at random must not crowd out a path with a new op.
    paths = list(seen)
    has_new_op = {seen[path]: bool(set(path).difference(*paths[:n])) for n, path in enumerate(paths) if n}
    numbers = sorted(has_new_op, key=lambda number: not has_new_op[number])
    return LaterPasses(sorted(numbers[:_MOST_PATHS]), len(numbers[_MOST_PATHS:]), failed)


def runners_before(numbers: list[int], runner: Runner, run: Run) -> Iterator[tuple[int, Runner]]:
    """Yield each pass's number, from one, and a runner that starts from just before it."""
    for number in numbers:
        runner.reset()
        for earlier in range(number):
            _take_pass(runner, run, earlier)
        yield number + 1, Runner(runner.model, runner.root, runner.loss_fn, seed=number)
