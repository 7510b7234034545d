"""Runs work in a child process, so that nothing it patches, prints or crashes reaches other work.

This protects against accidents. It is no sandbox: the child has all of the user's rights.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from dpcheck.errors import CannotCheckError
from dpcheck.loading.failures import explain
from dpcheck.reporting.progress import ERASE_LINE
from dpcheck.tracing.sources import describe_error

Result = TypeVar("Result")
Progress = Callable[[str], None]

_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_POLL_SECONDS = 0.2


def start_method() -> str:
    """Fork shares what `preload` imported, but is unsafe on macOS and once CUDA is in use."""
    torch = sys.modules.get("torch")
    uses_cuda = torch is not None and torch.cuda.is_initialized()
    return "fork" if sys.platform == "linux" and not uses_cuda else "spawn"


def preload(modules: Iterable[str]) -> None:
    """Import modules once for all the children to come. They must run no torch op as they load."""
    if start_method() != "fork":
        return
    # Without this, a library that asks whether CUDA is available makes it unusable after a fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    for name in modules:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                importlib.import_module(name)
        except (Exception, SystemExit):
            # A child that needs the module meets the same failure from a clean start, and reports it.
            for partial in [loaded for loaded in sys.modules if loaded.startswith(f"{name}.")]:
                del sys.modules[partial]


def run_isolated(work: Callable[[Progress], Result], progress: Progress | None = None) -> Result:
    """Return `work(progress)` from a new process, whose output goes to stderr.

    Raises:
        CannotCheckError: the work raised anything at all, or its process ended without an answer.
    """
    context: Any = multiprocessing.get_context(start_method())
    receiver, sender = context.Pipe(duplex=False)
    # Not a daemon, because those may not start the workers of a data loader.
    child = context.Process(target=_serve, args=(work, sender, progress is not None))
    with receiver:
        with sender:
            _start(child)
        try:
            return _await_answer(child, receiver, progress)
        finally:
            child.kill()
            child.join()


def _start(child: BaseProcess) -> None:
    # A child forked from a new thread has none of the caller's frames for a finding to point at, and
    # none of its thread-local state, such as an OpenMP pool whose workers would be missing.
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
        try:
            thread.submit(child.start).result()
        except OSError as error:
            raise CannotCheckError(f"could not start a process for it: {describe_error(error)}") from error


def _await_answer(child: BaseProcess, receiver: Connection, progress: Progress | None) -> Any:
    phase = "starting"
    # Polled, because a process that the work started may hold the pipe open after the child's death.
    while child.is_alive() or receiver.poll():
        if not receiver.poll(_POLL_SECONDS):
            continue
        try:
            kind, content = receiver.recv()
        except (EOFError, OSError):
            break
        if kind == "result":
            return content
        if kind == "failure":
            raise CannotCheckError(*content)
        phase = content
        if progress is not None:
            progress(phase)
    child.join()
    raise CannotCheckError(f"its process {_describe_death(child.exitcode or 0)} (last phase: {phase})")


def _describe_death(code: int) -> str:
    if code >= 0:
        return f"exited with status {code} before the check was done, as after `os._exit({code})`"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")


def _serve(work: Callable[[Progress], Any], sender: Connection, shares_terminal: bool) -> None:
    try:
        # The collector would otherwise write to, and so copy, every page shared with the parent.
        gc.freeze()
        streams = _send_output_to_stderr(shares_terminal)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        try:
            try:
                result = work(lambda phase: sender.send(("progress", phase)))
            finally:
                _wind_up(streams)
            sender.send(("result", result))
        except BaseException as error:
            failure = _as_failure(error)
            sender.send(("failure", (str(failure), failure.place)))
    finally:
        # An orderly exit would wait for the user's threads, and spend a second on unloading torch.
        os._exit(1)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class _SharedTerminal(io.TextIOWrapper):
    """Clears the parent's progress line before it starts a line of its own."""

    at_line_start = True

    def write(self, text: str) -> int:
        if text:
            super().write(ERASE_LINE + text if self.at_line_start else text)
            self.at_line_start = text.endswith("\n")
        return len(text)


def _send_output_to_stderr(shares_terminal: bool) -> list[Any]:
    """Redirect Python's streams and the descriptors beneath them. Return the streams to be flushed."""
    os.dup2(2, 1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    kind = _SharedTerminal if shares_terminal and os.isatty(2) else io.TextIOWrapper
    sys.stdout, sys.stderr = (
        kind(
            io.BufferedWriter(io.FileIO(fd, "w", closefd=False)),
            errors="backslashreplace",
            line_buffering=True,
        )
        for fd in (1, 2)
    )
    return [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]


def _wind_up(streams: list[Any]) -> None:
    for worker in multiprocessing.active_children():
        worker.terminate()
    for stream in (*streams, sys.stdout, sys.stderr):
        # The work may have closed or replaced a stream, and its verdict stands without its prints.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _as_failure(error: BaseException) -> CannotCheckError:
    if os.environ.get("DPCHECK_TRACEBACK"):
        traceback.print_exception(error)
    if isinstance(error, CannotCheckError):
        return error
    if isinstance(error, MemoryError):
        return CannotCheckError("it ran out of memory")
    if not isinstance(error, Exception):
        return explain("its code", error)
    own = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(_PACKAGE)
    ]
    where = f"{os.path.relpath(own[-1].filename, os.path.dirname(_PACKAGE))}:{own[-1].lineno}"
    return CannotCheckError(
        f"internal error in dpcheck, at {where}: {describe_error(error).rstrip('.')}. This is dpcheck's own "
        "fault, not the model's; set DPCHECK_TRACEBACK=1 for details"
    )
