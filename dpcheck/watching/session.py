"""The watcher of one process: its journal, its patches, and the guard around all that it does."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import multiprocessing.process
import os
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpcheck.errors import CheckError
from dpcheck.reporting.findings import Finding, Place
from dpcheck.tracing.sources import Stack, describe_error
from dpcheck.watching.journal import Journal
from dpcheck.watching.patching import Patches
from dpcheck.watching.verdict import report_of

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop

SETTINGS_VARIABLE = "DPCHECK_WATCH"

# In order: a module, and the file in `hooks` that follows it once the script has imported it.
_HOOKS = (
    ("torch", "torch_core"),
    ("torch", "torch_data"),
    ("torch", "torch_optimizers"),
    ("opacus", "opacus_setup"),
    ("opacus", "opacus_steps"),
    ("dpcheck.witness.bench", "checker"),
    ("dpcheck_engine.mechanism.private_gradients", "bundled"),
)

_current: Session | None = None


@dataclass(frozen=True)
class Settings:
    folder: str
    steps: int | None = None
    raises: bool = False

    def encoded(self) -> str:
        return json.dumps(vars(self))


class Stop(SystemExit):
    """Ends a process that has taken the steps that were asked for, with the exit status of a success."""


class _ThreadState(threading.local):
    # No hook observes while this is not zero.
    quiet = 0
    # Tensor ops and module calls are not followed while this is not zero.
    blind = 0


class Session:
    def __init__(self, settings: Settings, *, is_whole_process: bool = False) -> None:
        self.is_whole_process = is_whole_process
        self.settings, self.folder = settings, Path(settings.folder)
        self.journal = Journal()
        self.patches = Patches()
        self.thread = _ThreadState()
        self.active = False
        self.loop: Loop | None = None
        self._has_new_error = False

    def start(self) -> None:
        global _current
        if _current is not None:
            raise RuntimeError("this process is already being watched")
        _current, self.active = self, True
        self._follow_children()
        for module, hooks in _HOOKS:
            self.patches.when_imported(module, functools.partial(self._install, hooks))

    def close(self) -> None:
        global _current
        _current, self.active = None, False
        self.patches.undo.close()

    def _install(self, hooks: str) -> None:
        self.thread.quiet += 1
        try:
            if self.loop is None:
                from dpcheck.watching.loop import Loop

                self.loop = Loop(self)
            importlib.import_module(f"dpcheck.watching.hooks.{hooks}").install(self.loop)
        except Exception as error:
            self.failed(error)
        finally:
            self.thread.quiet -= 1

    def _follow_children(self) -> None:
        process = multiprocessing.process.BaseProcess
        bootstrap = process._bootstrap  # type: ignore[attr-defined]

        # Such a child leaves by `os._exit`, past every exit handler.
        def run_and_finish(*args: Any, **kwargs: Any) -> Any:
            status = bootstrap(*args, **kwargs)
            if self.active:
                if status and (self.journal.private_steps or self.journal.plain_steps):
                    self.cannot_pass(f"a child process that was training exited with status {status}")
                self.finish(complete=not status)
            return status

        self.patches.replace(process, "_bootstrap", run_and_finish)

    def forked(self) -> None:
        self.journal = Journal(engine=self.journal.engine)

    @property
    def listening(self) -> bool:
        return self.active and not self.thread.quiet

    @property
    def is_about_to_raise(self) -> bool:
        return self._has_new_error and self.settings.raises

    @contextlib.contextmanager
    def observing(self, *, may_raise: bool = True) -> Iterator[None]:
        """Run the watcher's own code. Its failure goes into the report, and never into the script."""
        self.thread.quiet += 1
        try:
            with self.loop.flow.blinded() if self.loop else contextlib.nullcontext():
                yield
        except Exception as error:
            self.failed(error)
        finally:
            self.thread.quiet -= 1
        if may_raise and self.is_about_to_raise and not self.thread.quiet:
            self._has_new_error = False
            raise CheckError(report_of([self.journal]))

    def failed(self, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        text = f"dpcheck itself failed ({type(error).__name__} at {where}), so some checks did not run"
        if text not in self.journal.gaps:
            traceback.print_exception(error)
            self.cannot_pass(text)

    def add(self, finding: Finding) -> None:
        same = [f for f in self.journal.findings if (f.code, f.place) == (finding.code, finding.place)]
        if all(earlier.severity != finding.severity for earlier in same):
            self.journal.findings.append(finding)
            self._has_new_error |= finding.severity == "error"
            self.save()

    def assume(self, text: str) -> None:
        if text not in self.journal.assumptions:
            self.journal.assumptions.append(text)
            self.save()

    def cannot_pass(self, text: str, place: Place | None = None) -> None:
        if text not in self.journal.gaps:
            self.journal.gaps[text] = place
            self.save()

    def save(self) -> None:
        self.journal.save(self.folder)

    def stop_if_done(self) -> None:
        if self.settings.steps is not None and self.journal.private_steps >= self.settings.steps:
            self.journal.stopped = True
            self.finish(complete=False)
            raise Stop

    def crashed(self, error: BaseException) -> None:
        if isinstance(error, CheckError):
            for finding in error.report.findings:
                self.add(finding)
        text = "CheckError" if isinstance(error, CheckError) else describe_error(error)
        if self.loop is not None:
            from dpcheck.witness.failures import without_values

            text = without_values(text, None)
        self.journal.crash, self.journal.crash_place = text, Stack.of_error(error).user_place()

    def finish(self, *, complete: bool) -> None:
        """Make the checks that need the whole run. `complete` says that the script ran to its end."""
        if self.journal.finished:
            return
        if self.loop is not None:
            with self.observing(may_raise=False):
                self.loop.end(complete=complete)
        self.journal.finished = True
        if self.loop is not None or self.journal.crash:
            self.save()


def current() -> Session | None:
    return _current


def _after_fork() -> None:
    if _current is not None:
        _current.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
