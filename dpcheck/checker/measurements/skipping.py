"""Finds the parameters that a random draw leaves out of some passes, as LayerDrop does."""

import contextlib
import sys
from itertools import takewhile
from types import FrameType
from typing import Any

import torch

from dpcheck.checker.analysis.runs import Run, is_small
from dpcheck.checker.running import randomness
from dpcheck.checker.running.runner import Runner
from dpcheck.diagnostics.stacks import Frame, Stack
from dpcheck.tracing.batches import Batch
from dpcheck.tracing.torch_internals import DispatchMode, Operator, signature_of
from dpcheck.tracing.weightless import running_without_weights
from dpcheck_engine._base.nested import tensors_in
from dpcheck_engine._base.source import author_of

# A uniform draw at either end shows a skip however rare it is. Other draws can only be tried.
_ENDS, _FORCED = (1e-4, 1 - 1e-4), ("rand", "uniform", "bernoulli")
_TRIES_IF_CHEAP, _TRIES, _CHEAP_OPS = 40, 6, 1500


def _is_for_the_batch(shape: tuple[int, ...], batch: Batch) -> bool:
    return len(shape) <= 1 and shape != (batch.size,)


class _Pass(DispatchMode):
    """Notes the lines that run, and where each parameter is first read."""

    def __init__(self, runner: Runner, batch: Batch, end: float | None) -> None:
        super().__init__()
        self._batch, self._end = batch, end
        self._names = {id(parameter): name for name, parameter in runner.parameters.items()}
        self.reads: dict[str, Stack] = {}
        self.lines: list[Frame] = []

    def follow(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            self.lines.append(Frame(frame.f_code, frame.f_lasti))
        return self.follow if author_of(frame.f_code.co_filename) in ("user", "library") else None

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for name in filter(None, (self._names.pop(id(t), None) for t in tensors_in([args, kwargs]))):
            self.reads[name] = Stack.capture(sys._getframe())
        signature, end, result = signature_of(func), self._end, func(*args, **(kwargs or {}))
        if end is None or signature.name not in _FORCED or not _is_for_the_batch(result.shape, self._batch):
            return result
        given = signature.bind(args, kwargs or {})
        if signature.name == "bernoulli":
            return result.copy_(torch.as_tensor(end < given.get("p", args[0])))
        low, high = given.get("from", 0), given.get("to", 1)
        return result.fill_(low + end * (high - low))


def find_skips(runner: Runner, runs: list[Run]) -> dict[str, Stack]:
    """For each parameter that one pass reads and another on the same batch does not: where they part."""
    draws = [
        (run.batch, op.name)
        for run in runs
        for op in run.trace.ops
        if op.draws and _is_for_the_batch(op.shape, run.batch)
    ]
    batch = draws[0][0] if draws else runs[0].batch
    ends: list[float | None] = list(_ENDS) if draws else []
    if runner.uses_foreign_randomness or any(name not in _FORCED for _, name in draws):
        is_cheap = is_small(runner, batch) and len(runs[0].trace.ops) < _CHEAP_OPS
        ends += [None] * (_TRIES_IF_CHEAP if is_cheap else _TRIES)
    passes = []
    for seed, end in enumerate(ends):
        # A generator that the model holds has no seed of ours, and a reset would repeat its draws.
        if end is not None or not seed or not runner.snapshot.reach.generators:
            runner.reset()
        randomness.seed_everything(seed)
        part, tracer = batch.take(), sys.gettrace()
        mode = running_without_weights() if runner.weightless else contextlib.nullcontext()
        # A pass that fails shows no skip. Such paths are reported by the search for other paths.
        with contextlib.suppress(Exception), mode, _Pass(runner, batch, end) as each:
            sys.settrace(each.follow)
            try:
                runner.loss(part)
            finally:
                sys.settrace(tracer)
            passes.append(each)
    runner.reset()
    found = {}
    for name in runner.parameters:
        last = {name in each.reads: each for each in passes}
        if len(last) == 2:
            found[name] = _parting(last[True].reads[name], last[True], last[False])
    return found


def _parting(read_at: Stack, reading: _Pass, skipping: _Pass) -> Stack:
    # Other functions have random branches of their own, as augmentations do.
    depths = {id(frame.code): depth for depth, frame in enumerate(read_at.frames)}
    one, other = ((at for at in each.lines if id(at.code) in depths) for each in (reading, skipping))
    shared = [at for at, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
    return Stack((shared[-1], *read_at.frames[depths[id(shared[-1].code)] + 1 :])) if shared else read_at
