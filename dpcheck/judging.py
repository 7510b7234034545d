"""Asks every rule for every engine, and makes the report for one of them."""

from __future__ import annotations

import dataclasses

from dpcheck.analysis.facts import Facts
from dpcheck.engines import ENGINES, Engine
from dpcheck.reporting.findings import Finding, Report, Verdict
from dpcheck.rules import catalogue
from dpcheck.tracing.sources import place_of_definition

_SEVERITY_ORDER = ("error", "warning", "note")


def findings_by_engine(facts: Facts, chosen: Engine, ignored: frozenset[str]) -> dict[str, list[Finding]]:
    return {name: _findings(facts, engine, chosen, ignored) for name, engine in ENGINES.items()}


def with_later_pass(
    known: dict[str, list[Finding]], later: dict[str, list[Finding]], number: int
) -> dict[str, list[Finding]]:
    """Add the errors that a pass on another path has, in place of any notes about the same causes."""
    merged = {}
    for name, findings in known.items():
        errors = {(finding.code, finding.place) for finding in findings if finding.severity == "error"}
        new = {
            (f.code, f.place): dataclasses.replace(
                f, message=f"{f.message} (on a path that pass {number} takes)"
            )
            for f in later[name]
            if f.severity == "error"
            and (f.code, f.place) not in errors
            and not (errors and catalogue()[f.code].last_resort)
        }
        merged[name] = [f for f in findings if (f.code, f.place) not in new] + list(new.values())
    return merged


def report_for(facts: Facts, chosen: Engine, by_engine: dict[str, list[Finding]]) -> Report:
    findings, bundled = by_engine[chosen.name], by_engine["dpcheck"]
    if chosen.uses_hooks:
        findings = [_with_bundled_engine_advice(finding, bundled) for finding in findings]
    else:
        findings = findings + [_as_harmless(f) for f in by_engine["opacus"] if _only_about_hooks(f)]
    fallback = facts.subject.place or place_of_definition(facts.subject.loss_fn)
    findings = [f if f.place else dataclasses.replace(f, place=fallback) for f in findings]
    findings.sort(key=lambda f: (_SEVERITY_ORDER.index(f.severity), f.file or "", f.line or 0, f.code))
    verdicts = {name: _verdict(found) for name, found in by_engine.items()}
    return Report(engine=chosen.name, findings=findings, verdicts=verdicts)


def _findings(facts: Facts, engine: Engine, chosen: Engine, ignored: frozenset[str]) -> list[Finding]:
    rules = catalogue().values()
    found = [finding for rule in rules if not rule.last_resort for finding in rule.apply(facts, engine)]
    # A fault in the gradients would only show again in a step with Opacus, even if it is ignored.
    blocking = [
        finding
        for finding in found
        if finding.code not in ignored
        or (engine.uses_hooks and finding.kind not in ("optimizer", "state-leak"))
    ]
    # Someone who does not train with Opacus should not wait for it to load.
    if not _verdict(blocking).errors and (chosen.uses_hooks or not engine.uses_hooks):
        found += [finding for rule in rules if rule.last_resort for finding in rule.apply(facts, engine)]
    return found


def _verdict(findings: list[Finding]) -> Verdict:
    severities = [finding.severity for finding in findings]
    return Verdict(errors=severities.count("error"), warnings=severities.count("warning"))


def _only_about_hooks(finding: Finding) -> bool:
    return catalogue()[finding.code].hooks_only and (
        finding.severity != "note" or finding.kind != "unsupported"
    )


def _as_harmless(finding: Finding) -> Finding:
    effect = "this matters to Opacus only; the bundled engine needs no change"
    return dataclasses.replace(finding, severity="note", effect=effect, help="")


def _with_bundled_engine_advice(finding: Finding, bundled: list[Finding]) -> Finding:
    errors = {other.code for other in bundled if other.severity == "error"}
    refused_there_too = finding.code == "DP401" and any(
        set(finding.modules) & set(other.modules) for other in bundled if other.severity == "error"
    )
    if (
        finding.severity != "error"
        or finding.code in errors
        or finding.kind == "no-gradient"
        or refused_there_too
    ):
        return finding
    if finding.kind == "normaliser":
        advice = "or use the bundled engine (--engine dpcheck), which does just that"
    elif errors:
        advice = "the bundled engine (--engine dpcheck) has no trouble with this part"
    else:
        advice = "or use the bundled engine (--engine dpcheck), which needs no change"
    return dataclasses.replace(finding, help=f"{finding.help}; {advice}" if finding.help else advice)
