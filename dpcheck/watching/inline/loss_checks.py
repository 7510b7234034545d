"""Applies the model rules to each new form of the loss that reaches a private step."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dpcheck.checker.running.randomness import random_state_kept, torch_random_state
from dpcheck.checker.subject import Options, Packed, Subject
from dpcheck.diagnostics.errors import CannotCheckError
from dpcheck.diagnostics.findings import Finding
from dpcheck.diagnostics.locations import Site, here, locate, place_of
from dpcheck.diagnostics.rules import Fault, catalogue
from dpcheck.diagnostics.stacks import Stack
from dpcheck.diagnostics.text import location
from dpcheck.opacus.attributes import skips_next_step, takes_ghost_norms
from dpcheck.opacus.wrapping import bare, left_expanded, wrapping_by
from dpcheck.source import syntax
from dpcheck.watching.events import Mixed, Step
from dpcheck.watching.inline.mixing_checks import MixingChecks, Packing
from dpcheck.watching.inline.model_copies import ModelCopies
from dpcheck.watching.inline.program import Program
from dpcheck.watching.inline.replay import Level, NotReplayableError, Replay
from dpcheck.watching.inline.tape import Entry, Recording, Tape
from dpcheck.watching.process.session import Session
from dpcheck.watching.provenance.labels import Pass
from dpcheck.watching.provenance.loss_shape import read_graph
from dpcheck.watching.state.history import History
from dpcheck.watching.state.models import Models
from dpcheck.watching.state.samples import Samples
from dpcheck_engine._base.internals import no_autocast

# Fewer samples show too little, and more only cost time.
_FEWEST, _ENOUGH = 4, 16
_MOST_FORMS, _MOST_WAITS = 12, 3
_REDUCTION, _FAILS_ON_SOME_SIZES, _EVAL_MODE = "DP204", "DP408", "DP407"
# A stand-in loss says nothing of these, but a norm erases its input under any loss.
_ERASES = "DP106"
_ABOUT_THE_LOSS = ("no-gradient", "reduction", "normaliser", "penalty")
# These take two samples in one pass.
_MIXING = ("mixing", "normaliser")
_ABOUT_COMPANY = (*_MIXING, "reduction")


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
    packing: Packing | None = None

    @property
    def is_single(self) -> bool:
        """Tell whether the loop took one sample at a time, and did so more than once."""
        return bool(self.program.others)


class LossChecks:
    def __init__(
        self,
        session: Session,
        history: History,
        models: Models,
        samples: Samples,
        tape: Tape,
        mixing: MixingChecks,
        emit: Callable[[object], None],
    ) -> None:
        self._mixing, self._emit = mixing, emit
        # What the experiments found, until a private step takes the pass, and then until its form is judged.
        self._mixed: weakref.WeakKeyDictionary[Pass, list[Mixed]] = weakref.WeakKeyDictionary()
        self._unreported: list[tuple[int, Mixed]] = []
        self._session, self._history, self._models = session, history, models
        self._samples, self._tape = samples, tape
        self._recordings: weakref.WeakKeyDictionary[Pass, Recording] = weakref.WeakKeyDictionary()
        self._done: set[int] = set()
        self._packings: dict[int, Packing] = {}
        # Forms that wait for a larger batch, or for a second size.
        self._waiting: dict[int, _Case] = {}
        # Forms whose reduction was not measured, or whose loss was not run at all.
        self.unmeasured: set[int] = set()
        self.unreplayed: set[int] = set()

    def _form(self, wrappers: list[Any], each: Pass) -> int:
        modes = [(type(w), type(bare(w)), w.loss_reduction, w.batch_first) for w in wrappers]
        return hash((each.shape.signature, *modes))

    def record(self, wrappers: list[Any], losses: list[Tensor], each: Pass, reached: list[Tensor]) -> None:
        if (form := self._form(wrappers, each)) not in self._done:
            recording = self._recordings[each] = self._tape.recording(losses, reached)
            if form not in self._packings and (packing := self._mixing.packing(wrappers, recording, each)):
                self._packings[form] = packing
        if found := self._mixing.check(wrappers, losses, each, reached):
            self._mixed[each] = found

    def forget(self, each: Pass) -> None:
        """Let go of a pass's batch."""
        self._recordings.pop(each, None)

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
            if each in self._mixed and self._samples.private_among(list(each.samples), step.setup):
                self._unreported += [(self._form(wrappers, each), mixed) for mixed in self._mixed.pop(each)]
            recording = self._recordings.pop(each, None)
            # Where the trainable set has changed, that is the cause of whatever the model rules would say.
            if recording is None or step.unhooked or not (each.shape.passes_hooks or each.samples):
                continue
            reached = self._models.wrappers_of(recording.reached) or wrappers
            samples = self._samples.private_among(list(each.samples), step.setup)
            if samples or not step.setup.records:
                skips = skips_next_step(step.optimizer) or bool(step.setup.clipped)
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
        self._report_mixing()

    def _report_mixing(self) -> None:
        """Mixing in the model or the loss shows in the experiment too, so the model rules speak first."""
        due = [mixed for form, mixed in self._unreported if form not in self._waiting]
        self._unreported = [pair for pair in self._unreported if pair[0] in self._waiting]
        for mixed in due:
            if any(f.kind in _MIXING and f.severity == "error" for f in self._session.journal.findings):
                return
            if mixed.obstacle:
                what = "the collation" if mixed.by_loader else "what the loop computes outside torch"
                self._session.cannot_pass(
                    f"{what} may mix records, and could not be tried on other batches: {mixed.obstacle}",
                    locate(*((site, "") for site in (*mixed.origins, mixed.site))).place,
                )
            else:
                self._emit(mixed)

    def _offer(self, form: int, case: _Case, *, at_once: bool) -> None:
        if form in self._done:
            return
        if len(self._done) >= _MOST_FORMS:
            self._session.assume(
                f"the loss takes many forms, and the model rules saw the first {_MOST_FORMS}"
            )
            self._done.add(form)
            return
        program, earlier = case.program, self._waiting.get(form)
        case.waits = earlier.waits + 1 if earlier else 0
        if earlier and program.size == 1 == earlier.program.size:
            program.others, earlier.program.others = [earlier.program, *earlier.program.others][:_ENOUGH], []
        if earlier and program.size < min(earlier.program.size, _FEWEST):
            earlier.waits = case.waits
            case, program, earlier = earlier, earlier.program, None
        self._waiting[form] = case
        patient = case.waits < _MOST_WAITS and not at_once
        if program.fields and program.size < (_FEWEST if patient else 2) and not at_once:
            return
        if not program.may_hold_its_size and program.size != 1:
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
        self._report_mixing()

    def _judge(self, form: int, *, is_late: bool = False) -> None:
        case, session = self._waiting.pop(form), self._session
        self._done.add(form)
        if case.program.lengths_without_samples:
            case.packing = self._packings.get(form)
        with random_state_kept(), torch.enable_grad(), no_autocast():
            copies = self._copies(case)
            if copies is None:
                return
            for replay in self._replays(case, copies):
                level = replay.level
                is_faithful = level == "alone" or self._is_faithful(replay, case, copies, compare=not is_late)
                if is_faithful and self._apply_rules(case, copies, replay):
                    if case.is_single:
                        session.assume("every pass held one sample, so faults that need two were left out")
                    if case.packing:
                        session.assume(
                            "the collator joins the records along one axis, so the model rules saw one "
                            "batch size only"
                        )
                    if case.packing and case.packing.growth is not None:
                        self._check_growth(case, case.packing.growth)
                    elif level != "whole":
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

    def _check_growth(self, case: _Case, growth: float) -> None:
        """Judge the reduction of a loss that only the collator can give a batch of another size."""
        declared = case.wrappers[0].loss_reduction
        # A penalty keeps a sum from doubling, and is reported by itself.
        if growth > 1.05 if declared == "mean" else growth < 1.05:
            fault = Fault(
                f"the loss is not a {declared} over the batch, but loss_reduction is {declared!r}",
                locate((case.site, "")),
                "doubling the batch scales each sample's gradient by "
                f"{growth if declared == 'mean' else growth / 2:.2f} (measured)",
                f"take the {declared} over the batch of every term",
            )
            self._session.add(self._placed(catalogue()[_REDUCTION].finding(fault), case))

    def _copies(self, case: _Case) -> ModelCopies | None:
        try:
            return ModelCopies([bare(wrapper) for wrapper in case.wrappers], case.wrappers)
        except Exception as error:
            why = f"the model cannot be copied ({type(error).__name__}), so the model rules were not applied"
            self._session.cannot_pass(why, place_of(case.site))
            return None

    def _replays(self, case: _Case, copies: ModelCopies) -> Iterator[Replay]:
        """Yield ways to run the loss, from the one that shows most to the one that asks least of the tape."""
        program, wrapper = case.program, case.wrappers[0]
        calls = program.calls or program.recording.calls[-1:]
        is_part = case.in_parts and any(program.size not in call.inputs[0].shape[:2] for call in calls)
        ways: list[tuple[Level, Entry | None]] = []
        if program.fields and not is_part and not program.has_appended_rows:
            ways += (
                [("whole", None), ("one size", None)]
                if program.formulas is not None and not case.packing
                else [("one size", None)]
            )
        if calls and any(tensor.dim() for tensor in calls[0].inputs):
            ways += [("one size", calls[0]), ("alone", calls[0])] if program.calls else [("alone", calls[0])]
        reduction = wrapper.loss_reduction if case.ghost else None
        for level, start in ways:
            with contextlib.suppress(NotReplayableError):
                yield Replay(
                    program, copies, level, start, batch_first=wrapper.batch_first, reduction=reduction
                )

    def _is_faithful(self, replay: Replay, case: _Case, copies: ModelCopies, *, compare: bool) -> bool:
        recording, state = case.program.recording, torch_random_state()
        parameters = [copies.of(p) for p in recording.reached if p.requires_grad and copies.is_private(p)]
        buffers = [(buffer, buffer.clone()) for buffer in copies.model.buffers()]
        try:
            loss = replay(copies.model, replay.batch())
            if replay.resizable:
                replay(copies.model, replay.batch(3 if replay.size != 3 else 2))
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
        wanted = getattr(recording.value, case.wrappers[0].loss_reduction)().float()
        return (
            state != torch_random_state()
            or not compare
            or bool(torch.isclose(loss.detach().float().sum(), wanted, rtol=0.05, atol=1e-4))
        )

    def _apply_rules(self, case: _Case, copies: ModelCopies, replay: Replay) -> bool:
        # It loads the bundled engine, which may be the very import that has just loaded torch.
        from dpcheck.checker.checking import check_subject

        wrapper, level = case.wrappers[0], replay.level
        rows_are_batch = all(replay.size in call.inputs[0].shape[:2] for call in case.program.calls)
        batch = replay.batch(_ENOUGH if replay.resizable and rows_are_batch else None)
        options = Options(
            engine="opacus-ghost" if takes_ghost_norms(wrapper) else "opacus",
            batch_first=wrapper.batch_first,
            loss_reduction="mean" if level == "alone" else wrapper.loss_reduction,
            route="script",
            wrapping=wrapping_by(wrapper),
        )
        subject = Subject(
            model=copies.model,
            loss_fn=replay,
            batch=batch,
            real_batch=replay.batch(),
            place=place_of(case.site),
            packed=Packed(case.program.lengths_without_samples, case.packing.place) if case.packing else None,
        )
        try:
            report = check_subject(subject, options)
        except CannotCheckError:
            return False
        for finding in report.findings:
            if finding.code == _FAILS_ON_SOME_SIZES and level != "whole":
                continue
            if level == "alone" and finding.kind in _ABOUT_THE_LOSS and finding.code != _ERASES:
                continue
            if case.is_single and (finding.kind in _ABOUT_COMPANY or finding.code == _FAILS_ON_SOME_SIZES):
                continue
            # The checker has cut the batch by rows that are not the records. The collator's batches decide.
            if case.packing and case.packing.is_separable and finding.kind in _ABOUT_COMPANY:
                continue
            if case.regrouped and finding.kind in ("sample-axis", "reduction"):
                self._session.assume(
                    "the script changes Opacus's per-sample gradients itself, and that was not checked"
                )
                continue
            self._session.add(self._placed(finding, case))
        return True

    def _placed(self, finding: Finding, case: _Case) -> Finding:
        wrapped = self._models.wrapped.get(case.wrappers[0])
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
            entries.insert(0, (self._history.site("evaluated", case.wrappers[0]), "eval mode is set here"))
        at = locate(*entries, (case.site, "it takes effect here"))
        # The loop shows by itself whether it meets such a batch, and at its rate it may never.
        severity = "note" if finding.code == _FAILS_ON_SOME_SIZES else finding.severity
        return dataclasses.replace(finding, severity=severity, place=at.place, related=at.related)

    def check_failed_call(self, module: nn.Module, entry: Entry | None) -> None:
        """Look at a private model whose call raised an error, which leaves no loss to replay."""
        wrapper = self._models.wrapper_of(bare(module))
        wrapped = self._models.wrapped.get(wrapper) if wrapper is not None else None
        if entry is None or wrapped is None or wrapped.unmodelled or not any(t.dim() for t in entry.inputs):
            return
        if left_expanded(bare(wrapper)):
            return
        case = _Case(Program.of(Recording(None, None, [entry], [], False, []), []), [wrapper], here())
        copies = self._copies(case)
        if copies is not None:
            for replay in self._replays(case, copies):
                self._apply_rules(case, copies, replay)


def _line(site: Stack) -> str:
    place = place_of(site)
    return location(place) if place else "an unknown line"
