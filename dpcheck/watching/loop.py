"""All that is known about the training in one process, and the rules that are told of it."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import torch

from dpcheck.rules import catalogue
from dpcheck.rules._rule import LoopRule
from dpcheck.tracing.sources import Stack
from dpcheck.watching import exchange, fingerprints
from dpcheck.watching.accounts import Accounts
from dpcheck.watching.events import End, Release
from dpcheck.watching.flow import Flow
from dpcheck.watching.history import Deed, History
from dpcheck.watching.inline.model_checks import ModelChecks
from dpcheck.watching.inline.tape import Tape
from dpcheck.watching.models import Models, innermost
from dpcheck.watching.raw_updates import RawUpdates
from dpcheck.watching.records import Catalogue
from dpcheck.watching.samples import Samples
from dpcheck.watching.sites import here
from dpcheck.watching.tables import IdTable
from dpcheck.watching.updates import Updates, state_of
from dpcheck.watching.writes import Writes

if TYPE_CHECKING:
    from dpcheck.watching.session import Session

# An observer runs up to its `yield` before the call, and gets the result there, or `Failed`.
Observer = Generator[None, Any, None]

# A fault in a loop comes again at every step, and finding its lines is not free.
_MOST_REPORTS = 50


class Failed:
    def __init__(self, error: Exception) -> None:
        self.error = error


class Loop:
    def __init__(self, session: Session) -> None:
        self.session, self.thread = session, threading.current_thread()
        self.history, self.catalogue, self.models = History(), Catalogue(), Models()
        self.flow, self.writes, self.tape = Flow(self), Writes(self), Tape(self)
        self.samples, self.updates, self.raw_updates = Samples(self), Updates(self), RawUpdates(self)
        self.accounts, self.model_checks = Accounts(self), ModelChecks(self)
        self.optimizers: IdTable[bool] = IdTable()
        self.last_model: weakref.ref[torch.nn.Module] | None = None
        self.first_plain_step: Stack | None = None
        self.seeded: Stack | None = None
        self.noise_states, self.sampler_states = fingerprints.Seen(), fingerprints.Seen()
        self.noise_repeats, self.distributed_releases = False, 0
        self.exchange, self.fingerprints = exchange, fingerprints
        # Looks for the cause of an exception. The engine's hooks set it.
        self.explain: Callable[[Exception], None] | None = None
        self._rules: dict[type, list[LoopRule]] = defaultdict(list)
        self._reports: Counter[str] = Counter()
        for rule in catalogue().values():
            if isinstance(rule, LoopRule):
                for event in rule.events:
                    self._rules[event].append(rule)

    def emit(self, event: object) -> None:
        for rule in self._rules[type(event)]:
            if self._reports[rule.code] >= _MOST_REPORTS:
                continue
            try:
                for finding in rule.judge(self, event):
                    self._reports[rule.code] += finding.severity == "error"
                    self.session.add(finding)
            except Exception as error:
                self.session.failed(error)

    def use_engine(self, name: str) -> None:
        if self.session.journal.engine != name:
            self.session.journal.engine = name
            self.session.save()

    def release(self, release: Release, optimizer: Any) -> None:
        """A noised gradient is about to be made, for `optimizer` to apply."""
        setup, optimizer = release.setup, innermost(optimizer)
        for sample in release.samples:
            if sample.origin != "whole" or not setup.releases:
                self.raw_updates.declare_private(sample.records)
        if not setup.releases:
            setup.continues = self.accounts.continues(release.parameters)
        self.raw_updates.find_in(
            [*release.parameters, *state_of(optimizer, release.parameters)], release.site
        )
        setup.releases += 1
        self.accounts.last_release = release
        self.emit(release)
        self.samples.released(release.samples)
        self.updates.expect(optimizer)

    def count_private_step(self) -> None:
        journal = self.session.journal
        journal.private_steps += 1
        if journal.private_steps == 1:
            self.session.save()

    def count_plain_step(self) -> None:
        journal = self.session.journal
        journal.plain_steps += 1
        if journal.plain_steps == 1:
            self.first_plain_step = here()
            self.session.save()

    def end(self, *, complete: bool) -> None:
        self.model_checks.finish()
        if complete:
            self.samples.report_left_over()
        self.emit(End(complete))
        self.accounts.hand_on()

    def around(
        self, owner: Any, name: str, *, blind: bool = False, quiet: bool = False, explains: bool = False
    ) -> Callable[[Callable[..., Observer]], Callable[..., Observer]]:
        """Patch a function so that an observer, which takes the same arguments, runs around it.

        During the call, `blind` stops following tensor ops and `quiet` stops all observing. With
        `explains`, an exception is taken as a sign that the state should be examined.
        """
        session, thread = self.session, self.session.thread

        def install(observer: Callable[..., Observer]) -> Callable[..., Observer]:
            stored = vars(owner).get(name)
            original = stored.__func__ if isinstance(stored, classmethod) else getattr(owner, name)

            def resume(steps: Observer | None, result: Any) -> None:
                with session.observing():
                    if steps is not None:
                        with contextlib.suppress(StopIteration):
                            steps.send(result)
                    if explains and isinstance(result, Failed) and self.explain is not None:
                        self.explain(result.error)

            @functools.wraps(original)
            def observed(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling() or not session.listening:
                    return original(*args, **kwargs)
                steps = None
                with session.observing():
                    steps = _started(observer, args, kwargs)
                try:
                    thread.quiet += quiet
                    try:
                        with self.flow.blinded() if blind or quiet else contextlib.nullcontext():
                            result = original(*args, **kwargs)
                    finally:
                        thread.quiet -= quiet
                except Exception as error:
                    resume(steps, Failed(error))
                    raise
                if steps is not None:
                    resume(steps, result)
                return result

            session.patches.replace(
                owner, name, classmethod(observed) if isinstance(stored, classmethod) else observed
            )
            return observer

        return install

    def note_calls(self, owner: Any, name: str, deed: Deed) -> None:
        """Remember the line of each call of a method, as `deed` done to its object."""

        @self.around(owner, name)
        def observe(subject: Any, *args: Any, **kwargs: Any) -> Observer:
            yield
            self.history.note(subject, deed)


def _started(observer: Callable[..., Observer], args: Any, kwargs: Any) -> Observer | None:
    try:
        steps = observer(*args, **kwargs)
    except TypeError:
        # No line of the observer has run yet. The arguments do not fit, and the call itself will say so.
        return None
    return steps if next(steps, False) is None else None
