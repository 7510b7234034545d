"""One forward and one backward pass for a group of samples, each as a batch of one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from dpcheck_engine._gradients.batch import Batch, Field
from dpcheck_engine._gradients.batching import Batching
from dpcheck_engine._gradients.functions import Functions
from dpcheck_engine._gradients.parts import Dense, Part
from dpcheck_engine._gradients.per_sample import Deferred, Group, PerSample, Stop, summary
from dpcheck_engine._gradients.problem import Problem
from dpcheck_engine._gradients.rehearsal import Rehearsal
from dpcheck_engine._gradients.source import Source, source_of
from dpcheck_engine._gradients.state import Write, tensors_held
from dpcheck_engine._gradients.terms import Terms, split_gradients

Gradients = dict[str, list[Part]]

_WAYS_TO_LOOK = (
    *("getattribute", "getitem", "setitem", "iter", "len", "contains", "bool", "hash", "repr", "str"),
    *("format", "eq", "ne", "lt", "le", "gt", "ge", "add", "radd", "mul", "rmul"),
)


class Abandoned(Exception):
    """These samples cannot run together.

    Attributes:
        groups: Where a branch on data is the cause, the positions of the samples that take each side.
        source: The user's line.
    """

    def __init__(self, cause: str, groups: list[list[int]] | None, source: Source | None) -> None:
        super().__init__(cause)
        self.groups, self.source = groups, source


def run_together(
    problem: Problem, rehearsal: Rehearsal, batch: Batch, samples: list[int]
) -> tuple[Tensor, Gradients]:
    """Return the samples' losses, on the host, and their gradients less the penalty."""
    group = Group(len(samples))
    try:
        with _pass(problem, group, samples) as batching:
            return _run(problem, rehearsal, batch, samples, batching)
    except (Exception, Stop) as error:
        # The loop decides whether this is the user's error, and raises it there if so.
        stop = group.stopped or Stop(summary(error))
        source = source_of([stop, error], problem.loss_fn)
        # Their frames would keep the pass's activations alive while the next one runs.
        stop.__traceback__ = stop.__context__ = error.__traceback__ = None
    finally:
        group.running = False
    raise Abandoned(str(stop), stop.groups, source)


@contextlib.contextmanager
def _pass(problem: Problem, group: Group, samples: list[int]) -> Iterator[Batching]:
    batching = Batching(group, problem.state, problem.draws)
    with problem.isolated(), problem.draws.of_samples(samples), contextlib.closing(batching):
        yield batching


def _run(
    problem: Problem, rehearsal: Rehearsal, batch: Batch, samples: list[int], batching: Batching
) -> tuple[Tensor, Gradients]:
    state, group = problem.state, batching.group
    inputs = batch.build([_as_one_sample(field, samples, group) for field in batch.fields])
    tracker = Terms(batching) if rehearsal.penalty else None
    with batching, Functions(batching), tracker or contextlib.nullcontext():
        loss = problem.loss(inputs)
    if group.stopped:
        raise group.stopped
    # A checkpoint repeats its writes in the backward pass, so expected ones are compared before it.
    expected = state.changes() if rehearsal.writes else {}
    if rehearsal.writes:
        _check_writes(batching, rehearsal, expected)

    terms = tracker.of(loss) if tracker else []
    group.in_backward = True
    with batching, Functions(batching):
        found, data_free = split_gradients(loss, terms, problem.parameters)
    if group.stopped:
        raise group.stopped
    _check_writes(batching, rehearsal, state.changes() | expected)

    if rehearsal.penalty.keys() - data_free.keys() or any(map(batching.level, data_free.values())):
        group.stop("the penalty cannot be told apart from the samples' own terms")

    with torch.no_grad():
        parts: Gradients = {}
        common: dict[str, Tensor] = {}
        for name in found:
            grad = batching.resolve(found[name])
            if isinstance(grad, Deferred):
                parts[name] = list(grad.parts)
                common |= {} if grad.common is None else {name: grad.common}
            elif isinstance(grad, PerSample):
                parts[name] = [Dense(grad.rows)]
            else:
                common[name] = grad
        # Where the penalty has cancelled, it leaves zeros, which would cost a copy for each sample.
        shared = [(name, grad) for name, grad in common.items() if not tracker or grad.to_dense().any()]
        beyond = rehearsal.beyond_penalty(data_free).items() if tracker else ()
        rehearsal.missed |= not rehearsal.known and bool(common)
        for name, left in (*shared, *beyond):
            parts.setdefault(name, []).append(Dense(group.rows(left.to_dense())))
        return group.rows(batching.resolve(loss)).reshape(-1).cpu().double(), parts


def _check_writes(batching: Batching, rehearsal: Rehearsal, writes: dict[str, Write]) -> None:
    state = batching.state
    for name in writes.keys() & state.registered:
        if any(isinstance(batching.resolve(t), PerSample) for t in tensors_held(writes[name].value)):
            batching.group.stop(f"`{name}` is given a value for each sample")
    if names := rehearsal.unexpected(state, writes):
        batching.group.stop(f"`{min(names)}` is written in a way that the data decides")


def _as_one_sample(field: Field, samples: list[int], group: Group) -> Any:
    if not isinstance(field.value, Tensor):
        return _unreadable(field.name, group)
    index = torch.tensor(samples, device=field.value.device)
    # A copy, because the loss may write into it and the pass may be run again.
    rows = field.value.detach().index_select(0, index).contiguous()
    return group.fresh(rows.view(group.size, 1, *rows.shape[1:])).requires_grad_(field.value.requires_grad)


def _unreadable(name: str, group: Group) -> object:
    """Stand in for a field that is no tensor. It may be passed around, and any look at it ends the pass."""

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        group.stop(f"`{name}`, which is not a tensor, is read")

    return type("Unreadable", (), {f"__{method}__": stop for method in _WAYS_TO_LOOK})()
