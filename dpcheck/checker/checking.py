"""One whole check: record the runs, gather the facts, and have them judged."""

import contextlib
import copy
import dataclasses
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn

from dpcheck.checker.analysis.optimizers import read_optimizer
from dpcheck.checker.analysis.paths import find_later_passes, runners_before
from dpcheck.checker.analysis.runs import record_runs
from dpcheck.checker.analysis.sizes import is_small
from dpcheck.checker.facts import Facts
from dpcheck.checker.places import Places
from dpcheck.checker.running.failures import Failure
from dpcheck.checker.running.heap import hand_back_free_memory
from dpcheck.checker.running.runner import Runner
from dpcheck.checker.running.trial_runs import lazy_names, size_lazy_layers
from dpcheck.checker.subject import Options, Subject
from dpcheck.checker.versions import version_notes
from dpcheck.checker.weightless import WeightlessFacts
from dpcheck.diagnostics.engines import ENGINES
from dpcheck.diagnostics.errors import CannotCheckError
from dpcheck.diagnostics.judging import ByEngine, findings_by_engine, report_for, with_later_pass
from dpcheck.diagnostics.report import Report
from dpcheck.diagnostics.wording import count
from dpcheck.opacus import step as opacus_step
from dpcheck.opacus.hook_plan import plan_under
from dpcheck.opacus.wrapping import Wrapping, unwrapped, wrapping_of
from dpcheck.tracing.batches import Batch
from dpcheck.tracing.cuda import cuda_notes
from dpcheck_engine._base.holding import rewindable
from dpcheck_engine._base.reach import Reach

T = TypeVar("T")

_WORTH_COLLECTING = 100_000


def check_subject(
    subject: Subject,
    options: Options,
    progress: Callable[[str], None] | None = None,
    inspect: Callable[[Facts, ByEngine], None] | None = None,
) -> Report:
    """`inspect` gets the facts and each engine's findings, while the model is still as it was checked."""
    validate(subject)
    with contextlib.ExitStack() as cleanup:
        report = _check(subject, options, progress, inspect, cleanup)
    parameters = (p for p in subject.model.parameters() if not nn.parameter.is_lazy(p))
    if sum(parameter.numel() for parameter in parameters) > _WORTH_COLLECTING:
        # The graph is full of cycles, and training is about to need the memory that they hold.
        gc.collect()
    hand_back_free_memory()
    return report


def _check(
    subject: Subject,
    options: Options,
    progress: Callable[[str], None] | None,
    inspect: Callable[[Facts, ByEngine], None] | None,
    cleanup: contextlib.ExitStack,
) -> Report:
    progress = progress or (lambda phase: None)
    wrapping = wrapping_of(subject.model)
    batch_first = setting("batch_first", options.batch_first, wrapping, default=True)
    loss_reduction = setting("loss_reduction", options.loss_reduction, wrapping, default="mean")
    assumptions, engine = list(subject.assumptions), options.engine
    if wrapping and wrapping.ghost and engine == "opacus":
        engine = "opacus-ghost"
        assumptions.append(
            "the model is already wrapped for ghost clipping, so the verdict is for opacus-ghost"
        )

    assumptions += version_notes(ENGINES[engine])
    root = unwrapped(subject.model)
    optimizer = None if subject.optimizer is None else read_optimizer(subject.optimizer, root)
    places = Places(root)
    was_training = root.training
    wrapping = wrapping or options.wrapping
    if wrapping and wrapping.expanded:
        subject = dataclasses.replace(subject, model=root)

    def gather(runner: Runner, only: Batch | None = None) -> Facts:
        runner.reset()
        plan = plan_under(wrapping, runner.root, batch_first=batch_first)
        progress("tracing")
        runs, failed_sizes = record_runs(
            runner,
            subject,
            plan,
            batch_first=batch_first,
            max_ops=options.max_ops,
            only=only,
            assume=assumptions.append,
        )
        for run in runs:
            cleanup.callback(run.release)
        return (WeightlessFacts if runner.weightless else Facts)(
            subject=subject,
            runner=runner,
            plan=plan,
            runs=runs,
            failed_sizes=failed_sizes,
            places=places,
            wrapping=wrapping,
            optimizer=optimizer,
            was_training=was_training,
            batch_first=batch_first,
            loss_reduction=loss_reduction,
            progress=progress,
            engine=ENGINES[engine],
            path=options.path,
        )

    with runner_for(subject, batch_first) as runner:
        facts = gather(runner)
        first = facts.runs[0]
        passes = find_later_passes(runner, first, small=is_small(runner, first.batch))
        # A watched script takes its later passes itself, and each new path is then checked.
        facts.failed_pass = None if options.route == "script" else passes.failed
        if passes.left_out:
            assumptions.append(f"{count(passes.left_out, 'more path')} that later passes take went unchecked")
        by_engine = findings_by_engine(facts, facts.engine, options.ignored)
        by_chance = facts.causes.measured.is_put_down_to_chance
        for number, later in runners_before(passes.numbers, runner, first):
            of_later = gather(later, first.batch)
            found = findings_by_engine(of_later, facts.engine, options.ignored)
            by_engine = with_later_pass(by_engine, found, number)
            by_chance |= of_later.causes.measured.is_put_down_to_chance
        runner.reset()
        # The bundled engine takes no packed batch, so no help offers it.
        route = None if subject.packed else options.route
        report = report_for(facts.engine, by_engine, facts.fallback_place, route)
        if inspect is not None:
            inspect(facts, by_engine)
        if report.ok and by_chance:
            assumptions.append(
                "the loss makes random draws that cannot be repeated for a sample alone, so a fault can pass "
                "for chance. Draw them with torch, for the whole batch at once"
            )
        if isinstance(facts, WeightlessFacts):
            assumptions += facts.caveats(report)
        elif facts.engine.uses_hooks and report.ok and opacus_step.caveat():
            assumptions.append(opacus_step.caveat())
        elif not facts.engine.uses_hooks and report.ok and (reason := facts.bundled_engine.not_compared):
            assumptions.append(f"the bundled engine's sums were not compared with the loop's: {reason}")
    return dataclasses.replace(report, assumptions=(*assumptions, *cuda_notes()))


def validate(subject: Subject, *, trains: bool = True) -> None:
    if not isinstance(subject.model, nn.Module):
        raise CannotCheckError(f"the model must be a torch.nn.Module, not {type(subject.model).__name__}")
    if not callable(subject.loss_fn):
        raise CannotCheckError(
            f"loss_fn must be a function of (model, batch), not {type(subject.loss_fn).__name__}"
        )
    if subject.optimizer is not None and not hasattr(subject.optimizer, "param_groups"):
        raise CannotCheckError(
            f"the optimizer must be a torch optimizer, not {type(subject.optimizer).__name__}"
        )
    if trains and not any(parameter.requires_grad for parameter in subject.model.parameters()):
        raise CannotCheckError("the model has no trainable parameter", subject.place)


def setting(name: str, given: T | None, wrapping: Wrapping | None, default: T) -> T:
    wrapped = getattr(wrapping, name, None)
    if given is not None and wrapped is not None and given != wrapped:
        raise CannotCheckError(
            f"{name}={given!r} was asked for, but Opacus already wraps the model with {wrapped!r}"
        )
    return given if given is not None else wrapped if wrapped is not None else default


@contextlib.contextmanager
def runner_for(subject: Subject, batch_first: bool) -> Iterator[Runner]:
    """Borrow the model, or a copy if it has lazy layers, which the first call changes for good."""
    model = subject.model
    with contextlib.ExitStack() as cleanup:
        with torch.inference_mode(False):
            if lazy_names(model):
                try:
                    model = copy.deepcopy(model)
                except Exception as error:
                    raise Failure.of(error).cannot_check("the lazy layers cannot be materialised") from error
                size_lazy_layers(subject, model, batch_first=batch_first)
            cleanup.enter_context(rewindable(Reach(model, subject.loss_fn), strict=False))
            runner = Runner(model, unwrapped(model), subject.loss_fn)
        with runner.borrowed():
            yield runner
