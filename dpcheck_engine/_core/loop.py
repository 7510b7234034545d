"""One sample's gradient by plain autograd: the definition, and the fallback."""

from __future__ import annotations

from torch import Tensor

from dpcheck_engine._base.errors import StateLeakError
from dpcheck_engine._core.batch import Batch
from dpcheck_engine._core.problem import Problem
from dpcheck_engine._core.taint import Taint
from dpcheck_engine._core.terms import Terms, split_gradients
from dpcheck_engine._penalty.search import Rehearsal, leaked


def run_alone(
    problem: Problem, rehearsal: Rehearsal, batch: Batch, index: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a sample's loss, and its gradient less the penalty."""
    state = problem.state
    with problem.isolated(), problem.draws.of_samples([index]):
        fields = batch.sample(index)
        taint = Taint(state, problem.draws, fields, synthetic=False)
        with taint, Terms(taint) as tracker:
            loss = problem.loss(batch.build(fields))
        writes = state.changes()
        if leaks := leaked(state, taint, writes) & state.registered or rehearsal.unexpected(state, writes):
            raise StateLeakError(leaks)

        terms = tracker.of(loss)
        taint.following = False
        with taint, tracker:
            found, data_free = split_gradients(loss, terms, problem.parameters)
        if leaks := (state.changes().keys() - writes.keys()) & state.registered:
            raise StateLeakError(leaks)

        gradient = {name: grad.detach().to_dense() for name, grad in found.items()}
        for name, left in rehearsal.beyond_penalty(data_free).items():
            gradient[name] = gradient[name] + left if name in gradient else left.to_dense()
        return loss.detach().clone(), gradient
