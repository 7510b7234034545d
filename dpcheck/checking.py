"""One whole check: record the runs, gather the facts, and have them judged."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import dataclasses
import gc
import sys
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from dpcheck.analysis.facts import Facts
from dpcheck.analysis.optimizers import read_optimizer
from dpcheck.analysis.paths import other_paths
from dpcheck.analysis.places import Places
from dpcheck.analysis.runs import is_small, record_runs
from dpcheck.analysis.weightless import WeightlessFacts
from dpcheck.batches import Batch, read_batch
from dpcheck.engines import ENGINES
from dpcheck.engines.opacus_plan import plan_hooks
from dpcheck.engines.opacus_wrapping import Wrapping, unwrapped, wrapping_of
from dpcheck.errors import CannotCheckError
from dpcheck.judging import findings_by_engine, report_for, with_later_pass
from dpcheck.reporting.findings import Finding, Report
from dpcheck.subject import Options, Subject
from dpcheck.torch_internals import is_lazy
from dpcheck.tracing.births import birth_of
from dpcheck.witness import real_opacus
from dpcheck.witness.bench import Bench
from dpcheck.witness.failures import Failure
from dpcheck.witness.randomness import random_state_kept
from dpcheck_engine._base.holding import rewindable
from dpcheck_engine._base.reach import Reach

T = TypeVar("T")

_WORTH_COLLECTING = 100_000


def check_subject(
    subject: Subject,
    options: Options,
    progress: Callable[[str], None] | None = None,
    inspect: Callable[[Facts, dict[str, list[Finding]]], None] | None = None,
) -> Report:
    """`inspect` gets the facts and each engine's findings, while the model is still as it was checked."""
    _validate(subject)
    with contextlib.ExitStack() as cleanup:
        report = _check(subject, options, progress, inspect, cleanup)
    parameters = (p for p in subject.model.parameters() if not nn.parameter.is_lazy(p))
    if sum(parameter.numel() for parameter in parameters) > _WORTH_COLLECTING:
        # The graph is full of cycles, and training is about to need the memory that they hold.
        gc.collect()
    _hand_back_free_memory()
    return report


def _hand_back_free_memory() -> None:
    """glibc keeps what was freed, in pieces of the check's sizes, which training could only partly reuse."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _check(
    subject: Subject,
    options: Options,
    progress: Callable[[str], None] | None,
    inspect: Callable[[Facts, dict[str, list[Finding]]], None] | None,
    cleanup: contextlib.ExitStack,
) -> Report:
    progress = progress or (lambda phase: None)
    wrapping = wrapping_of(subject.model)
    batch_first = _setting("batch_first", options.batch_first, wrapping, default=True)
    loss_reduction = _setting("loss_reduction", options.loss_reduction, wrapping, default="mean")
    assumptions, engine = list(subject.assumptions), options.engine
    if wrapping and wrapping.ghost and engine == "opacus":
        engine = "opacus-ghost"
        assumptions.append(
            "the model is already wrapped for ghost clipping, so the verdict is for opacus-ghost"
        )

    root = unwrapped(subject.model)
    optimizer = None if subject.optimizer is None else read_optimizer(subject.optimizer, root)
    places = Places({path: birth_of(module) for path, module in root.named_modules()})
    with torch.inference_mode(False):
        model = _materialised(subject, batch_first) if is_lazy(root) else subject.model
        cleanup.enter_context(rewindable(Reach(model, subject.loss_fn), strict=False))
        bench = Bench(model, unwrapped(model), subject.loss_fn)
    was_training = root.training
    replays_all = wrapping is not None and wrapping.force_functorch

    def gather(bench: Bench, only: Batch | None = None) -> Facts:
        bench.reset()
        plan = plan_hooks(bench.root, batch_first=batch_first, force_functorch=replays_all)
        progress("tracing")
        runs, failed_sizes = record_runs(
            bench, subject, plan, batch_first=batch_first, max_ops=options.max_ops, only=only
        )
        for run in runs:
            cleanup.callback(run.release)
        return (WeightlessFacts if bench.weightless else Facts)(
            subject=subject,
            bench=bench,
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
            for_opacus=ENGINES[engine].uses_hooks,
            path=options.path,
        )

    with bench.borrowed():
        facts = gather(bench)
        by_engine = findings_by_engine(facts, ENGINES[engine], options.ignored)
        first = facts.runs[0]
        for number, later in other_paths(bench, first, small=is_small(bench, first.batch)):
            found = findings_by_engine(gather(later, first.batch), ENGINES[engine], options.ignored)
            by_engine = with_later_pass(by_engine, found, number)
        bench.reset()
        report = report_for(facts, ENGINES[engine], by_engine)
        if inspect is not None:
            inspect(facts, by_engine)
        if isinstance(facts, WeightlessFacts):
            assumptions += facts.caveats(report)
        elif ENGINES[engine].uses_hooks and report.ok and real_opacus.caveat():
            assumptions.append(real_opacus.caveat())
        elif not ENGINES[engine].uses_hooks and report.ok and (reason := facts.bundled_engine.not_compared):
            assumptions.append(f"the bundled engine's sums were not compared with the loop's: {reason}")
    return dataclasses.replace(report, assumptions=tuple(assumptions))


def _validate(subject: Subject) -> None:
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
    if not any(parameter.requires_grad for parameter in subject.model.parameters()):
        raise CannotCheckError("the model has no trainable parameter", subject.place)


def _setting(name: str, given: T | None, wrapping: Wrapping | None, default: T) -> T:
    wrapped = getattr(wrapping, name, None)
    if given is not None and wrapped is not None and given != wrapped:
        raise CannotCheckError(
            f"{name}={given!r} was asked for, but Opacus already wraps the model with {wrapped!r}"
        )
    return given if given is not None else wrapped if wrapped is not None else default


def _materialised(subject: Subject, batch_first: bool) -> nn.Module:
    """Return a copy whose lazy layers have their shapes: the first call changes them for good."""
    with random_state_kept():
        try:
            model = copy.deepcopy(subject.model)
            given = subject.make_batch(3) if subject.make_batch else subject.batch
            subject.loss_fn(model, read_batch(given, batch_first=batch_first).take().data)
        except Exception as error:
            raise Failure.of(error).cannot_check("the lazy layers cannot be materialised") from error
    if is_lazy(model):
        names = [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]
        raise CannotCheckError(f"the loss never calls the lazy layers that hold {', '.join(names)}")
    return model
