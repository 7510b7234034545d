"""The data-free part of a step: the penalty's gradient, and the writes to state that are kept.

Both come from a pass on a template, so no record can decide their value or their presence. Further
passes, with other values, sizes and seeds, weed out what only looks data-free.

Once the template has shown neither, its pass is spared wherever the samples' own pass shows that it
would again: see `stands_for`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from dpcheck_engine._base.errors import StateLeakError
from dpcheck_engine._base.snapshot import State, Write, same
from dpcheck_engine._core.backward import gradients, graph_outline
from dpcheck_engine._core.batch import Batch
from dpcheck_engine._core.problem import Problem
from dpcheck_engine._core.taint import Taint
from dpcheck_engine._core.terms import Term, Terms
from dpcheck_engine._penalty.template import Recipe, Template

_Choice = Callable[[list[Term]], list[Term]]


@dataclass
class Rehearsal:
    """What a pass does whatever the data is.

    Attributes:
        penalty: The gradient of the data-free terms.
        writes: The writes to apply once, when every sample is done.
        unsteady: The state whose new value varies with the seed or the sizes, so cannot be predicted.
        known: Whether a template ran.
        assumed: Whether that was in an earlier call, and has yet to be confirmed for this one.
        failure: Why none did, where one was tried.
        missed: Set by a sample that shows a term or a write for which a template was needed.
    """

    penalty: dict[str, Tensor] = field(default_factory=dict)
    writes: dict[str, Write] = field(default_factory=dict)
    unsteady: set[str] = field(default_factory=set)
    known: bool = False
    assumed: bool = False
    failure: str | None = None
    missed: bool = False

    @property
    def idle(self) -> bool:
        """Whether a template ran, and left the samples' passes nothing to allow for."""
        return self.known and not (self.penalty or self.writes or self.unsteady)

    def unexpected(self, state: State, writes: Mapping[str, Write]) -> set[str]:
        """Name the parameters and saved buffers that a sample left otherwise than the template did."""
        names = ((writes.keys() | self.writes.keys()) & state.registered) - state.unsaved - self.unsteady
        if not self.known:
            self.missed |= bool(names)
            return set()
        return names & _differing(writes, self.writes)

    def beyond_penalty(self, data_free: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Subtract the penalty from a sample's data-free gradient. What is left is clipped with it."""
        self.missed |= not self.known and bool(data_free)
        left = dict(data_free)
        for name, penalty in self.penalty.items():
            own = left.pop(name, None)
            if own is None:
                left[name] = -penalty
            elif not _close(own, penalty):
                left[name] = own.to_dense() - penalty
        return left


@dataclass
class _Pass:
    loss: Tensor
    terms: list[Term]
    writes: dict[str, Write]
    with_data: set[str]
    gradient: dict[str, Tensor]
    graph: object
    caught: bool


def stands_for(template: Template, batch: Batch, graph: object) -> bool:
    """Tell whether a pass that could not branch and wrote no state can replace the template's.

    With the template's outline, such a pass runs the ops that the template would. So `rehearse` would
    find this same graph, or an op that rejects its values, and either way give no penalty and no write.
    """
    return graph == template.idle and batch.outline is not None and batch.outline == template.batch.outline


def rehearse(problem: Problem, template: Template) -> Rehearsal:
    runner = _Runner(problem, template)
    accepted = runner.first_accepted(template.recipes(), wanted=list)
    if accepted is None:
        return Rehearsal(failure=runner.failure)
    recipe, first = accepted
    # Where samples could have stood for this pass, it must say what they do, or their presence would show.
    if template.idle is not None and first.caught:
        return Rehearsal(failure="it catches the error of an op")
    if first.graph == template.idle and not first.writes:
        return Rehearsal(known=True)
    template.idle = None
    if not first.terms and not first.writes:
        template.idle = None if first.caught else first.graph
        return Rehearsal(known=True)

    outline = (len(first.terms), sorted(first.writes), first.with_data)
    terms, dropped, unsteady = first.terms, set(first.with_data), set[str]()
    resized: list[tuple[Recipe, _Pass]] = []
    matched = len(terms)
    if template.steady != outline:
        for other, probe in filter(None, map(runner.first_accepted, template.other_values(recipe))):
            terms = _in_both(terms, probe.terms)
            varying = _differing(first.writes, probe.writes) - unsteady
            # What differs between two passes on the same values is no sign of data: `torch.seed()`, a clock.
            if varying - first.with_data and (control := runner.run(recipe)):
                unsteady |= _differing(first.writes, control.writes) - first.with_data
            varying = varying - unsteady | first.with_data
            if leaks := varying & problem.state.registered or runner.read_later(varying, recipe, other):
                raise StateLeakError(leaks)
            dropped |= varying
        for _, probe in filter(None, [runner.first_accepted([replace(recipe, seed=1)])]):
            terms = _in_both(terms, probe.terms)
            unsteady |= _differing(first.writes, probe.writes)
        if terms or first.writes.keys() - dropped:
            tried = (runner.first_accepted(sized, _among(terms)) for sized in template.other_sizes(recipe))
            resized = list(filter(None, tried))
        matched = len(terms)
        for _, probe in resized:
            terms = _in_both(terms, probe.terms)
            by_size = _differing(first.writes, probe.writes)
            dropped |= by_size
            unsteady |= by_size

    penalty = first.gradient if len(terms) == len(first.terms) else runner.gradient(recipe, terms)
    # Terms are matched by value, and one that is zero may still have a gradient that a size scales.
    for sized, probe in resized if penalty else ():
        again = probe.gradient if len(terms) == matched else runner.gradient(sized, terms)
        if again.keys() != penalty.keys() or not all(_close(again[n], penalty[n]) for n in penalty):
            terms, penalty = [], {}
    # A term that is zero now, as in a warm-up, has not shown what scales it.
    proven = len(terms) == len(first.terms) and all(term.contribution() != 0 for term in terms)
    if proven and dropped == first.with_data and not unsteady:
        template.steady = outline
    writes = {name: write for name, write in first.writes.items() if name not in dropped}
    return Rehearsal(penalty, writes, unsteady, known=True)


def leaked(state: State, taint: Taint, writes: Mapping[str, Write]) -> set[str]:
    """Name all state that now holds marked data."""
    values = {name: write.value for name, write in writes.items()} | state.replaced()
    return taint.leaks | {name for name, value in values.items() if taint.holds_data(value)}


class _Runner:
    def __init__(self, problem: Problem, template: Template) -> None:
        self.problem, self.template = problem, template
        self.failure: str | None = None

    def first_accepted(
        self, recipes: Iterable[Recipe], wanted: _Choice | None = None
    ) -> tuple[Recipe, _Pass] | None:
        for recipe in recipes:
            if (done := self.run(recipe, wanted=wanted)) is not None:
                return recipe, done
        return None

    def run(self, *recipes: Recipe, wanted: _Choice | None = None) -> _Pass | None:
        """Run each recipe from the state that the one before left, and describe the last.

        The `wanted` terms are differentiated here, while the state is as their graph saw it.
        """
        state = self.problem.state
        with self.problem.isolated():
            for recipe in recipes:
                fields = self.template.fill(recipe)
                taint = Taint(state, self.problem.draws, fields, synthetic=True)
                terms, loss = Terms(taint), None
                try:
                    with self.problem.draws.of_template(recipe.seed), taint, terms:
                        loss = self.problem.loss(self.template.batch.build(fields))
                except Exception as error:
                    # A loss may reject made-up values. A fault of its own shows on the real samples.
                    self.failure = self.failure or f"{type(error).__name__}: {error}"
                writes = state.changes()
                with_data = leaked(state, taint, writes)
                if leaks := with_data & state.registered:
                    raise StateLeakError(leaks)
                if loss is None:
                    return None
            assert loss is not None
            found, graph = terms.of(loss), graph_outline(loss)
            taint.following, gradient = False, {}
            if wanted and found:
                with self.problem.draws.of_template(recipe.seed), taint, terms:
                    gradient = gradients(wanted(found), self.problem.parameters)
            values = [Term(value.detach().clone(), coefficient) for value, coefficient in found]
            dense = {name: grad.to_dense() for name, grad in gradient.items()}
            return _Pass(loss.detach().clone(), values, writes, with_data, dense, graph, taint.raised)

    def read_later(self, names: set[str], recipe: Recipe, other: Recipe) -> set[str]:
        """Of attributes that are given data, name those that carry it into the next pass."""
        if not names:
            return set()
        after_same, after_other = self.run(recipe, recipe), self.run(other, recipe)
        if after_same is None or after_other is None:
            return set()
        carried = names & _differing(after_same.writes, after_other.writes) & after_same.writes.keys()
        # A list that only grows is a log, which no pass needs.
        carried = {name for name in carried if type(after_same.writes[name].value) is not list}
        moves_loss = not same(after_same.loss, after_other.loss)
        if (moves_loss or carried) and (control := self.run(recipe, recipe)):
            moves_loss &= same(after_same.loss, control.loss)
            carried -= _differing(after_same.writes, control.writes)
        return names if moves_loss else carried

    def gradient(self, recipe: Recipe, terms: list[Term]) -> dict[str, Tensor]:
        done = self.run(recipe, wanted=_among(terms)) if terms else None
        return done.gradient if done else {}


def _among(terms: list[Term]) -> _Choice:
    return lambda found: _in_both(found, terms)


def _differing(a: Mapping[str, Write], b: Mapping[str, Write]) -> set[str]:
    return (a.keys() ^ b.keys()) | {n for n in a.keys() & b.keys() if not same(a[n].value, b[n].value)}


def _in_both(terms: list[Term], others: list[Term]) -> list[Term]:
    unmatched = [term.contribution() for term in others]
    kept = []
    for term in terms:
        own = term.contribution()
        index = next((i for i, other in enumerate(unmatched) if same(own, other)), None)
        if index is not None:
            del unmatched[index]
            kept.append(term)
    return kept


def _close(a: Tensor, b: Tensor) -> bool:
    slack = 4 * torch.finfo(b.dtype).eps * b.abs().max() if b.numel() else 0.0
    return bool(((a.to_dense() - b).abs() <= slack).all())
