"""What became of each target, which is all that a format prints."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from dpcheck.reporting.findings import Place, Report

Status = Literal["pass", "fail", "error"]

_EXIT_CODES = {"pass": 0, "fail": 1, "error": 2}


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A target as the user wrote it, with either its report or the `cause` for which it has none."""

    target: str
    engine: str
    report: Report | None = None
    cause: str = ""
    place: Place | None = None

    @property
    def status(self) -> Status:
        if self.report is None:
            return "error"
        return "pass" if self.report.ok else "fail"

    @property
    def error(self) -> str | None:
        return f"cannot check {self.target}: {self.cause}" if self.report is None else None


def exit_code(outcomes: Iterable[Outcome]) -> int:
    return max((_EXIT_CODES[outcome.status] for outcome in outcomes), default=0)
