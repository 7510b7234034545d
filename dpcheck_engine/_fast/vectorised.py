"""One forward and one backward pass for a group of samples, each as a batch of one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpcheck_engine._base.snapshot import Write, same, tensors_held
from dpcheck_engine._base.source import Source, source_of
from dpcheck_engine._core.backward import graph_outline
from dpcheck_engine._core.batch import Batch, Field
from dpcheck_engine._core.problem import Problem
from dpcheck_engine._core.terms import Terms, split_gradients
from dpcheck_engine._fast.batching import Batching
from dpcheck_engine._fast.functions import Functions
from dpcheck_engine._fast.parts import Dense, Part
from dpcheck_engine._fast.per_sample import Deferred, Group, PerSample, Stop, summary
from dpcheck_engine._fast.stand_ins import stand_in
from dpcheck_engine._penalty.search import Rehearsal

Gradients = dict[str, list[Part]]


class Outcome(NamedTuple):
    """What a pass found.

    Attributes:
        losses: Each sample's, on the host.
        gradients: Each sample's, less the penalty.
        graph: The outline of the loss's graph, if the rehearsal is only assumed and the forward pass
            could not branch and wrote no state.
    """

    losses: Tensor
    gradients: Gradients
    graph: object


class Abandoned(Exception):
    """These samples cannot run together.

    Attributes:
        groups: Where a branch on data is the cause, the positions of the samples that take each side.
        source: The user's line.
    """

    def __init__(self, cause: str, groups: list[list[int]] | None, source: Source | None) -> None:
        super().__init__(cause)
        self.groups, self.source = groups, source


def run_together(problem: Problem, rehearsal: Rehearsal, batch: Batch, samples: list[int]) -> Outcome:
    with _pass(problem, samples) as batching:
        result = _run(problem, rehearsal, batch, samples, batching)
    if carried := [field.name for field in batch.fields if not isinstance(field.value, Tensor)]:
        # `type()` and `match` look at a stand-in without its knowing. It is the same for the whole group,
        # so one sample shows whether the loss tells it from the real thing.
        given, real = (_loss_of(problem, batch, samples[0], real=real) for real in (False, True))
        if not same(given, real):
            cause = f"the loss tests the type of {' or '.join(f'`{name}`' for name in carried)}"
            raise Abandoned(cause, None, source_of([], problem.loss_fn))
    return result


@contextlib.contextmanager
def _pass(problem: Problem, samples: list[int]) -> Iterator[Batching]:
    group = Group(len(samples))
    batching = Batching(group, problem.state, problem.draws)
    try:
        with problem.isolated(), problem.draws.of_samples(samples), contextlib.closing(batching):
            yield batching
        return
    except (Exception, Stop) as error:
        # The loop decides whether this is the user's error, and raises it there if so.
        stop = group.stopped or Stop(summary(error))
        source = source_of([stop, error], problem.loss_fn)
        # Their frames would keep the pass's activations alive while the next one runs.
        stop.__traceback__ = stop.__context__ = error.__traceback__ = None
    finally:
        group.running = False
    raise Abandoned(str(stop), stop.groups, source)


def _loss_of(problem: Problem, batch: Batch, sample: int, *, real: bool) -> Tensor:
    with _pass(problem, [sample]) as batching:
        group = batching.group
        fields = [
            own if real and not isinstance(own, Tensor) else _as_one_sample(field, [sample], group)
            for field, own in zip(batch.fields, batch.sample(sample), strict=True)
        ]
        with batching, Functions(batching):
            loss = problem.loss(batch.build(fields))
        return group.rows(batching.resolve(loss)).detach().clone()


def _run(
    problem: Problem, rehearsal: Rehearsal, batch: Batch, samples: list[int], batching: Batching
) -> Outcome:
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
    graph = (
        graph_outline(loss) if rehearsal.assumed and not group.may_branch and not state.changes() else None
    )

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
        return Outcome(group.rows(batching.resolve(loss)).reshape(-1).cpu().double(), parts, graph)


def _check_writes(batching: Batching, rehearsal: Rehearsal, writes: dict[str, Write]) -> None:
    state = batching.state
    for name in writes.keys() & state.registered:
        if any(isinstance(batching.resolve(t), PerSample) for t in tensors_held(writes[name].value)):
            batching.group.stop(f"`{name}` is given a value for each sample")
    if names := rehearsal.unexpected(state, writes):
        batching.group.stop(f"`{min(names)}` is written in a way that the data decides")


def _as_one_sample(field: Field, samples: list[int], group: Group) -> Any:
    if not isinstance(field.value, Tensor):
        return stand_in(field, samples, group)
    rows, first = field.value.detach(), samples[0]
    # A copy, because the loss may write into it and the pass may be run again.
    if samples == list(range(first, first + group.size)):
        rows = rows[first : first + group.size].clone(memory_format=torch.contiguous_format)
    else:
        rows = rows.index_select(0, torch.tensor(samples, device=rows.device)).contiguous()
    return group.fresh(rows.view(group.size, 1, *rows.shape[1:])).requires_grad_(field.value.requires_grad)
