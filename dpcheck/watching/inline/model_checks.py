"""Applies the model rules to each new form of the loss that reaches a private step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dpcheck.analysis.places import Places
from dpcheck.engines.opacus_plan import plan_hooks
from dpcheck.errors import CannotCheckError
from dpcheck.reporting.findings import Finding
from dpcheck.reporting.text import location
from dpcheck.rules import catalogue
from dpcheck.rules._rule import Fault
from dpcheck.rules._wording import first_of
from dpcheck.subject import Options, Subject
from dpcheck.tracing.births import birth_of
from dpcheck.tracing.sources import Stack
from dpcheck.watching import syntax
from dpcheck.watching.events import Step
from dpcheck.watching.exchange import is_due
from dpcheck.watching.gradients import read_graph
from dpcheck.watching.inline.program import Program
from dpcheck.watching.inline.replay import Replay
from dpcheck.watching.inline.tape import Node, Recording
from dpcheck.watching.inline.twins import Twins
from dpcheck.watching.labels import Pass
from dpcheck.watching.models import bare, is_ghost
from dpcheck.watching.passes import rows_of
from dpcheck.watching.sites import Site, here, locate, place_of
from dpcheck.witness.randomness import random_state_kept

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop

# Fewer samples show too little, and more only cost time.
_FEWEST, _ENOUGH = 4, 16
_MOST_FORMS, _MOST_WAITS = 12, 3
_FAILS_ON_SOME_SIZES, _REFUSED, _EVAL_MODE = "DP408", "DP401", "DP407"
# A stand-in loss says nothing of these.
_ABOUT_THE_LOSS = ("no-gradient", "reduction", "normaliser", "penalty")


@dataclass(eq=False)
class _Case:
    program: Program
    wrappers: list[Any]
    site: Stack
    signature: int = 0
    ghost: bool = False
    # The batch is run in parts, or its per-sample gradients are regrouped, so rows need not be samples.
    in_parts: bool = False
    regrouped: bool = False
    waits: int = 0


class ModelChecks:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._done: set[int] = set()
        # Forms that wait for a larger batch, or for a second size.
        self._waiting: dict[int, _Case] = {}
        # Forms whose reduction was not measured, or whose loss was not run at all.
        self.unmeasured: set[int] = set()
        self.unreplayed: set[int] = set()

    def _form(self, wrappers: list[Any], each: Pass) -> int:
        modes = [(type(w), type(bare(w)), w.loss_reduction, w.batch_first) for w in wrappers]
        return hash((each.shape.signature, *modes))

    def record(
        self, wrappers: list[Any], losses: list[Tensor], each: Pass, reached: list[Tensor]
    ) -> Recording | None:
        if self._form(wrappers, each) in self._done:
            return None
        return self._loop.tape.recording(losses, reached)

    def check(self, step: Step, wrappers: list[Any]) -> None:
        if step.wrapped is None or step.wrapped.unmodelled:
            return
        # A rule for loops gives the line that left the model in eval mode.
        if step.error is not None and step.root is not None and not step.root.training:
            return
        passes, last = step.passes, step.wrapped.last_pass
        if step.error is not None and last is not None and last not in passes:
            passes = [*passes, last]
        for each in passes:
            recording, each.recording = each.recording, None
            # Where the trainable set has changed, that is the cause of whatever the model rules would say.
            if recording is None or step.unhooked or not (each.shape.passes_hooks or each.samples):
                continue
            reached = self._loop.models.wrappers_of(recording.reached) or wrappers
            samples = self._loop.samples.private_among(list(each.samples), step.setup)
            if samples or not step.setup.records:
                skips = step.optimizer._check_skip_next_step(pop_next=False) or bool(step.setup.clipped)
                program = Program.of(recording, samples)
                case = _Case(
                    program,
                    reached,
                    each.site,
                    each.shape.signature,
                    each.ghost,
                    skips or len(passes) > 1 or any(sample.wiped for sample in samples),
                    step.rows_edited,
                )
                self._offer(self._form(reached, each), case, at_once=step.error is not None)

    def _offer(self, form: int, case: _Case, *, at_once: bool) -> None:
        if form in self._done:
            return
        if len(self._done) >= _MOST_FORMS:
            self._loop.session.assume(
                f"the loss takes many forms, and the model rules saw the first {_MOST_FORMS}"
            )
            self._done.add(form)
            return
        program, earlier = case.program, self._waiting.get(form)
        case.waits = earlier.waits + 1 if earlier else 0
        if earlier and program.size < min(earlier.program.size, _FEWEST):
            earlier.waits = case.waits
            case, program, earlier = earlier, earlier.program, None
        self._waiting[form] = case
        patient = case.waits < _MOST_WAITS and not at_once
        if program.fields and program.size < (_FEWEST if patient else 2) and not at_once:
            return
        if not program.may_hold_its_size:
            program.keep_numbers()
        elif earlier and earlier.program.size not in (0, program.size) and earlier.program.fields:
            program.fit_formulas(earlier.program)
        elif patient and program.fields:
            return
        else:
            program.guess_formulas()
        self._judge(form)

    def finish(self) -> None:
        """Check what is still waiting, as well as one batch allows."""
        for form, case in list(self._waiting.items()):
            case.program.guess_formulas()
            self._judge(form, is_late=True)

    def _judge(self, form: int, *, is_late: bool = False) -> None:
        case, session = self._waiting.pop(form), self._loop.session
        self._done.add(form)
        with random_state_kept(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            twins = self._twins(case)
            if twins is None:
                return
            for replay, level in self._replays(case, twins):
                is_faithful = level == "alone" or self._is_faithful(replay, case, twins, compare=not is_late)
                if is_faithful and self._apply_rules(case, twins, replay, level):
                    if level != "whole":
                        self.unmeasured.add(case.signature)
                    if level == "alone":
                        self.unreplayed.add(case.signature)
                        session.assume(
                            f"the loss at {_line(case.site)} could not be replayed, "
                            "so the model rules saw the model alone"
                        )
                    return
        session.cannot_pass(
            "the model could not be run again on its batch, so the model rules were not applied",
            place_of(case.site),
        )

    def _twins(self, case: _Case) -> Twins | None:
        try:
            return Twins([bare(wrapper) for wrapper in case.wrappers], case.wrappers)
        except Exception as error:
            why = f"the model cannot be copied ({type(error).__name__}), so the model rules were not applied"
            self._loop.session.cannot_pass(why, place_of(case.site))
            return None

    def _replays(self, case: _Case, twins: Twins) -> Iterator[tuple[Replay, str]]:
        """Yield ways to run the loss, from the one that shows most to the one that asks least of the tape."""
        program, wrapper = case.program, case.wrappers[0]

        def replay() -> Replay:
            reduction = wrapper.loss_reduction if case.ghost else None
            return Replay(program, twins, batch_first=wrapper.batch_first, reduction=reduction)

        calls = program.calls or program.recording.calls[-1:]
        is_part = case.in_parts and any(program.size not in call.inputs[0].shape[:2] for call in calls)
        if program.fields and not is_part and not program.has_appended_rows:
            if program.formulas is not None:
                yield replay(), "whole"
            fixed = replay()
            fixed.resizable = False
            yield fixed, "one size"
        for level in ("one size", "alone"):
            if (
                calls
                and any(tensor.dim() for tensor in calls[0].inputs)
                and (level == "alone" or program.calls)
            ):
                from_model = replay()
                from_model.start_at(calls[0], alone=level == "alone")
                yield from_model, level

    def _is_faithful(self, replay: Replay, case: _Case, twins: Twins, *, compare: bool) -> bool:
        recording, state = case.program.recording, torch.default_generator.get_state()
        parameters = [twins.of(p) for p in recording.reached if p.requires_grad and twins.is_private(p)]
        buffers = [(buffer, buffer.clone()) for buffer in twins.model.buffers()]
        try:
            loss = replay(twins.model, replay.batch())
            if replay.resizable:
                replay(twins.model, replay.batch(3 if replay.size != 3 else 2))
        except Exception:
            # A way that fails gives place to the next, and the report says so if the last was needed.
            return False
        finally:
            for buffer, values in buffers:
                buffer.data.copy_(values)
        if loss.numel() != 1 or recording.value is None:
            return False
        if not set(map(id, parameters)) <= set(map(id, read_graph([loss])[1])):
            return False
        is_random = loss.device.type != "cpu" or not torch.equal(state, torch.default_generator.get_state())
        wanted = getattr(recording.value, case.wrappers[0].loss_reduction)().float()
        return (
            is_random
            or not compare
            or bool(torch.isclose(loss.detach().float().sum(), wanted, rtol=0.05, atol=1e-4))
        )

    def _apply_rules(self, case: _Case, twins: Twins, replay: Replay, level: str) -> bool:
        # It loads the bundled engine, which may be the very import that has just loaded torch.
        from dpcheck.checking import check_subject

        wrapper = case.wrappers[0]
        rows_are_batch = all(replay.size in call.inputs[0].shape[:2] for call in case.program.calls)
        batch = replay.batch(_ENOUGH if replay.resizable and rows_are_batch else None)
        options = Options(
            engine="opacus-ghost" if is_ghost(wrapper) and wrapper.use_ghost_clipping else "opacus",
            batch_first=wrapper.batch_first,
            loss_reduction="mean" if level == "alone" else wrapper.loss_reduction,
        )
        try:
            report = check_subject(
                Subject(model=twins.model, loss_fn=replay, batch=batch, place=place_of(case.site)), options
            )
        except CannotCheckError:
            return False
        for finding in report.findings:
            if finding.code == _FAILS_ON_SOME_SIZES and level != "whole":
                continue
            if level == "alone" and finding.kind in _ABOUT_THE_LOSS:
                continue
            if case.regrouped and finding.kind in ("sample-axis", "reduction"):
                self._loop.session.assume(
                    "the script changes Opacus's per-sample gradients itself, and that was not checked"
                )
                continue
            self._loop.session.add(self._placed(finding, case))
        return True

    def _placed(self, finding: Finding, case: _Case) -> Finding:
        wrapped = self._loop.models.wrapped.get(case.wrappers[0])
        site = wrapped.site if wrapped else None
        entries: list[tuple[Site, str]] = [(finding.place, ""), *((p, p.label) for p in finding.related)]
        if finding.kind in ("reduction", "normaliser"):
            entries += [(built, "the criterion is built here") for built in case.program.recording.criteria]
        if finding.kind == "reduction":
            entries.append(
                (syntax.argument(site, "loss_reduction") or site, "the reduction is declared here")
            )
        if finding.kind == "sample-axis":
            entries.append((syntax.argument(site, "batch_first"), "the sample axis is declared here"))
        if finding.code == _EVAL_MODE:
            entries.insert(
                0, (self._loop.history.site("evaluated", case.wrappers[0]), "eval mode is set here")
            )
        at = locate(*entries, (case.site, "it takes effect here"))
        # The loop shows by itself whether it meets such a batch, and at its rate it may never.
        severity = "note" if finding.code == _FAILS_ON_SOME_SIZES else finding.severity
        return dataclasses.replace(finding, severity=severity, place=at.place, related=at.related)

    def dropped_by_hooks(self, step: Step) -> list[str]:
        """Return the parameters whose plain gradient is not made up of their per-sample ones."""
        if not is_due(step.setup.releases + 1):
            return []
        dropped = []
        for name, parameter in step.trained.items():
            rows = rows_of(parameter)
            if len(rows) == 1 and len(rows[0]) and parameter.grad is not None and rows[0].element_size() >= 4:
                total = rows[0].mean(0) if step.wrapper.loss_reduction == "mean" else rows[0].sum(0)
                if (total - parameter.grad).norm() > 0.01 * total.norm() + 1e-4 * rows[0].norm():
                    dropped.append(name)
        return dropped

    def check_failed_call(self, module: nn.Module, node: Node | None) -> None:
        """Look at a private model whose call raised an error, which leaves no loss to replay."""
        wrapper = self._loop.models.wrapper_of(bare(module))
        wrapped = self._loop.models.wrapped.get(wrapper) if wrapper is not None else None
        if node is None or wrapped is None or wrapped.unmodelled or not any(t.dim() for t in node.inputs):
            return
        case = _Case(Program.of(Recording(None, None, [node], [], False, []), []), [wrapper], here())
        twins = self._twins(case)
        if twins is not None:
            for replay, level in self._replays(case, twins):
                self._apply_rules(case, twins, replay, level)

    def explain_refusal(self, root: nn.Module) -> None:
        """Name the layers for which Opacus would not wrap a model. There is no batch yet to run it on."""
        places, session = Places({path: birth_of(m) for path, m in root.named_modules()}), self._loop.session
        refused = [(each, each.refusal) for each in plan_hooks(root, batch_first=True) if each.refusal]
        for hooked, refusal in refused[:1]:
            paths = [each.path for each, other in refused if other == refusal]
            message = f"Opacus refuses {first_of(paths)}, of type {hooked.type_name}: {refusal.reason}"
            at = locate((places.module(hooked.path).place, ""), (here(), "it takes effect here"))
            fault = Fault(message, at, "Opacus raises an error", refusal.remedy, modules=paths)
            session.add(catalogue()[_REFUSED].finding(fault))
        if not root.training:
            at = locate((self._loop.history.site("evaluated", root), ""), (here(), "it takes effect here"))
            fault = Fault("the model is in eval mode", at, "Opacus refuses it", "call model.train() first")
            session.add(catalogue()[_EVAL_MODE].finding(fault))


def _line(site: Stack) -> str:
    place = place_of(site)
    return location(place) if place else "an unknown line"
