"""The one diagnostic type that every rule makes and every format prints."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Place:
    """A span of source code. Lines and columns count from 1, and `end_column` is exclusive.

    Columns count characters. `label` says why a related place matters.
    """

    file: str
    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    label: str = ""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause: what it is, where, what follows from it, and what to do."""

    code: str
    kind: str
    severity: Severity
    message: str
    place: Place | None = None
    related: tuple[Place, ...] = ()
    effect: str = ""
    help: str = ""
    modules: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()

    @property
    def file(self) -> str | None:
        return self.place.file if self.place else None

    @property
    def line(self) -> int | None:
        return self.place.line if self.place else None


@dataclass(frozen=True)
class Verdict:
    """How many errors and warnings a model has on one engine."""

    errors: int = 0
    warnings: int = 0


@dataclass(frozen=True, kw_only=True)
class Report:
    """The findings for `engine`, a verdict for every engine, and what the check had to assume."""

    engine: str
    findings: list[Finding]
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def __str__(self) -> str:
        from dpcheck.reporting.terminal import plain_text

        return plain_text(self)
