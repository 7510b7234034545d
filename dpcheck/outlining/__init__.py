"""Derives what the HTML report shows of a model from the facts of its check."""

from __future__ import annotations

from dpcheck.analysis.facts import Facts
from dpcheck.outlining.culprits import find_culprits
from dpcheck.outlining.folding import fold
from dpcheck.outlining.parameters import parameter_rows
from dpcheck.outlining.sites import Sites
from dpcheck.outlining.wiring import wire
from dpcheck.reporting.findings import Finding
from dpcheck.reporting.outline import Outline


def outline_of(facts: Facts, shown: list[Finding], by_engine: dict[str, list[Finding]]) -> Outline:
    """Outline the first run. Its picture marks the errors and warnings among `shown`."""
    trace, sites = facts.runs[0].trace, Sites()
    culprits = find_culprits(trace, [finding for finding in shown if finding.severity != "note"], sites)
    nodes, edges = wire(trace, fold(trace, culprits), culprits)
    rows = parameter_rows(facts.bench.root, trace, by_engine, sites)
    return Outline(tuple(nodes), tuple(edges), tuple(rows), len(trace.ops))
