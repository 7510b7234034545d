"""Merges the journals of all processes into one report."""

from __future__ import annotations

from collections.abc import Sequence

from dpcheck.errors import CannotCheckError
from dpcheck.reporting.findings import Finding, Report, Verdict
from dpcheck.reporting.text import count, location
from dpcheck.watching.journal import Journal

_SEVERITY_ORDER = ("error", "warning", "note")
_NO_ENGINE = "pytorch"


def engine_of(journals: Sequence[Journal]) -> str:
    return next((journal.engine for journal in journals if journal.engine), _NO_ENGINE)


def report_of(journals: Sequence[Journal], failure: str = "") -> Report:
    """`failure` says how the script ended, if not well.

    Raises:
        CannotCheckError: no error was found, but too little was seen to pass.
    """
    engine, findings = engine_of(journals), _findings(journals)
    assumptions = [text for journal in journals for text in journal.assumptions]
    gaps = {text: place for journal in journals for text, place in journal.gaps.items()}
    stopped = [journal for journal in journals if journal.stopped]
    crashed = next((journal for journal in journals if journal.crash), None)
    if stopped:
        assumptions.append(
            f"the run was stopped after {count(stopped[0].private_steps, 'private step')}, so later epochs, "
            "resumes, rounds, schedules and the final budget were not seen"
        )
    elif failure:
        what = f"the script crashed with {crashed.crash}" if crashed else f"the script {failure}"
        gaps = {what: crashed.crash_place if crashed else None, **gaps}
    if not gaps and not any(journal.private_steps or journal.plain_steps for journal in journals):
        gaps["no optimizer step was taken, so there was nothing to check"] = None
    elif not gaps and engine != _NO_ENGINE and not any(journal.private_steps for journal in journals):
        gaps["a DP engine was set up, but took no step"] = None
    if not failure and not stopped and any(j.private_steps and not j.finished for j in journals):
        assumptions.append("a process had not ended by itself, so its final accounts were not checked")

    severities = [finding.severity for finding in findings]
    if gaps and "error" not in severities:
        warnings = [_in_brief(finding) for finding in findings if finding.severity == "warning"]
        raise CannotCheckError("; ".join([*gaps, *warnings]), next(iter(gaps.values())))
    return Report(
        engine=engine,
        findings=findings,
        verdicts={engine: Verdict(severities.count("error"), severities.count("warning"))},
        assumptions=tuple(dict.fromkeys([*gaps, *assumptions])),
    )


def _findings(journals: Sequence[Journal]) -> list[Finding]:
    has_engine = any(journal.engine for journal in journals)
    found = [
        f for journal in journals for f in journal.findings if not (has_engine and f.kind == "no-engine")
    ]
    found.sort(key=lambda f: (_SEVERITY_ORDER.index(f.severity), f.file or "", f.line or 0, f.code))
    # Ranks run the same lines, and a cause is reported once.
    distinct: dict[object, Finding] = {}
    for finding in found:
        distinct.setdefault((finding.code, finding.file, finding.line), finding)
    return list(distinct.values())


def _in_brief(finding: Finding) -> str:
    where = f" at {location(finding.place)}" if finding.place else ""
    return f"also, warning {finding.code}{where}: {finding.message}"
