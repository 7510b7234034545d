"""The part of the gate that runs in a target's process: check the model, and sift its findings."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dpcheck.engines import ENGINES
from dpcheck.gate import baseline
from dpcheck.gate.anchoring import anchored, is_own
from dpcheck.gate.occurrences import Occurrences, line_of
from dpcheck.gate.plan import Check
from dpcheck.gate.suppressions import Comments, Suppression
from dpcheck.isolation import Progress
from dpcheck.reporting.findings import Finding, Report, Verdict
from dpcheck.reporting.outcomes import Hidden, Outcome
from dpcheck.rules import catalogue
from dpcheck.subject import Options, Subject

if TYPE_CHECKING:
    from dpcheck.analysis.facts import Facts

# What `Examination` imports when it runs.
IMPORTS = ("dpcheck.checking", "dpcheck.outlining")


@dataclass(frozen=True)
class Examined:
    outcome: Outcome
    # What a baseline would hold for the target now, and how many of its entries are no longer met.
    entries: tuple[baseline.Entry, ...] = ()
    stale: int = 0
    # The comments that this target may call idle, and those that it has, or may have, a use for.
    suppressions: frozenset[Suppression] = frozenset()
    used: frozenset[Suppression] = frozenset()


@dataclass
class _Sifted:
    kept: list[Finding]
    hidden: Counter[str]
    entries: list[baseline.Entry]


@dataclass(kw_only=True)
class Examination:
    """A job for `work_on_target`."""

    check: Check
    root: Path
    # None accepts every finding, for a baseline that is being written.
    accepted: list[baseline.Entry] | None
    # The comments of imported files are judged too, and not only those of the target's own.
    judges_imports: bool
    wants_outline: bool

    def __call__(self, subject: Subject, options: Options, progress: Progress) -> Examined:
        from dpcheck.checking import check_subject

        self._comments, self._stand_ins = Comments(), (subject.place, self.check.origin)
        self._used: set[Suppression] = set()
        found: list[Examined] = []
        report = check_subject(
            subject, options, progress, lambda facts, by_engine: found.append(self._judge(facts, by_engine))
        )
        (examined,) = found
        assert examined.outcome.report is not None
        report = dataclasses.replace(examined.outcome.report, assumptions=report.assumptions)
        return dataclasses.replace(examined, outcome=dataclasses.replace(examined.outcome, report=report))

    def _judge(self, facts: Facts, by_engine: dict[str, list[Finding]]) -> Examined:
        from dpcheck.judging import findings_by_engine, report_for
        from dpcheck.outlining import outline_of

        self._occurrences = Occurrences(facts)
        options = self.check.target.options
        is_ghost = options.engine == "opacus" and facts.wrapping is not None and facts.wrapping.ghost
        engine = ENGINES["opacus-ghost" if is_ghost else options.engine]
        hidden_codes = _error_codes(by_engine[engine.name]) - options.ignored
        if hidden_codes and not _error_codes(self._sift(by_engine[engine.name]).kept):
            # The rules of last resort gave way to errors that will not be shown, and must now have their say.
            again = findings_by_engine(facts, engine, options.ignored | hidden_codes)
            by_engine = {name: _with_last_resort(found, again[name]) for name, found in by_engine.items()}
        sifted = self._sift(report_for(facts, engine, by_engine).findings)
        kept = {name: self._sift(findings).kept for name, findings in by_engine.items()}
        verdicts = {name: _verdict(findings) for name, findings in kept.items()}
        outcome = Outcome(
            target=self.check.label,
            engine=options.engine,
            report=Report(engine=engine.name, findings=sifted.kept, verdicts=verdicts),
            strict=self.check.strict,
            hidden=Hidden(**sifted.hidden),
            outline=outline_of(facts, sifted.kept, kept) if self.wants_outline else None,
        )
        current = [entry for entry in self.accepted or () if entry.code not in options.ignored]
        suppressions = frozenset(found for file in self._judged_files() for found in self._comments.of(file))
        unasked = self._unasked(had_errors=bool(_error_codes(by_engine[engine.name])))
        used = self._used | {found for found in suppressions if found.code in unasked}
        stale = max(len(current) - sifted.hidden["baselined"], 0)
        return Examined(outcome, tuple(sifted.entries), stale, suppressions, frozenset(used))

    def _sift(self, findings: list[Finding]) -> _Sifted:
        kept, hidden = [], Counter[str]()
        for finding in findings:
            answers = [(found, self._answer(found)) for found in self._on_each_line(finding)]
            if unanswered := [found for found, answer in answers if not answer]:
                kept.append(unanswered[0])
            else:
                hidden[answers[0][1]] += 1
        # A finding may have moved to another line.
        kept.sort(
            key=lambda f: (f.severity == "note", f.severity != "error", f.file or "", f.line or 0, f.code)
        )
        if self.check.baseline is None:
            return _Sifted(kept, hidden, [])
        faults = [finding for finding in kept if finding.severity != "note"]
        entries = [baseline.entry_for(finding, self.check.baseline) for finding in faults]
        known = baseline.match(entries, entries if self.accepted is None else self.accepted)
        hidden["baselined"] = len(known)
        new = [finding for index, finding in enumerate(faults) if index not in known]
        return _Sifted(new + [finding for finding in kept if finding.severity == "note"], hidden, entries)

    def _on_each_line(self, finding: Finding) -> list[Finding]:
        first = anchored(finding, self.root, self._stand_ins)
        lines = {line_of(first.place): first}
        for other in self._occurrences.elsewhere(finding):
            other = anchored(other, self.root, ())
            if other.file and is_own(other.file, self.root):
                lines.setdefault(line_of(other.place), other)
        return list(lines.values())

    def _answer(self, finding: Finding) -> str:
        """Return the field of `Hidden` for what leaves the finding out, or nothing if it stays."""
        hiding = self._comments.hiding(finding)
        self._used.update(hiding)
        return "ignored" if self.check.selection.ignores(finding) else "suppressed" if hiding else ""

    def _judged_files(self) -> set[str]:
        files = {self.check.file} if self.check.file else set()
        if self.judges_imports:
            # Through `vars`, because some libraries import on any attribute that their modules are asked for.
            imported = (
                getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
            )
            own = os.path.join(self.root, "")
            files |= {
                file
                for file in imported
                if isinstance(file, str) and file.startswith(own) and file.endswith(".py")
                if is_own(file, self.root)
            }
            files |= {self.check.origin.file} if self.check.origin else set()
        return files

    def _unasked(self, had_errors: bool) -> set[str]:
        """Return the codes whose rules may not have run, so that their absence shows nothing."""
        rules = catalogue().values()
        return {rule.code for rule in rules if rule.last_resort and (had_errors or self.check.target.meta)}


def _with_last_resort(known: list[Finding], again: list[Finding]) -> list[Finding]:
    """`known` also holds the errors of later passes, which the facts of the first pass cannot give again."""
    return known + [found for found in again if catalogue()[found.code].last_resort and found not in known]


def _error_codes(findings: list[Finding]) -> frozenset[str]:
    return frozenset(finding.code for finding in findings if finding.severity == "error")


def _verdict(findings: list[Finding]) -> Verdict:
    severities = Counter(finding.severity for finding in findings)
    return Verdict(errors=severities["error"], warnings=severities["warning"])
