"""The report for people, laid out like rustc's.

Every line is assembled as a rich `Text` from printable pieces, so nothing in it is read as markup.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from dpcheck.reporting.excerpts import excerpt
from dpcheck.reporting.findings import Finding, Place, Report, Verdict
from dpcheck.reporting.outcomes import Outcome, tally
from dpcheck.reporting.text import count, location, printable

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_FRAME_STYLE = "bold blue"
_READY_STYLE = "bold green"
_NARROWEST = 30
_WIDEST_SOURCE = 200
_MOST_RELATED_EXCERPTS, _MOST_RELATED = 3, 8
_VERDICT_GAP = "    "


def plain_text(report: Report) -> str:
    """Return the report with no colour and no wrapping."""
    return "\n".join(line.plain for line in Layout(None).report(report))


def plain_finding(finding: Finding) -> str:
    return "\n".join(line.plain for line in Layout(None).finding(finding))


def plain_outcome(outcome: Outcome) -> str:
    return "\n".join(line.plain for line in Layout(None).outcome(outcome))


class TerminalReporter:
    """Prints each outcome as it arrives. Prose is wrapped only on a terminal, so a log can be searched."""

    def __init__(self, console: Console, targets: int) -> None:
        self.console = console
        self.has_several = targets > 1
        self.layout = Layout(console.width if console.file.isatty() else None)

    def add(self, outcome: Outcome) -> None:
        if self.has_several:
            self._print([Text(printable(outcome.target), "bold underline")])
        self._print(self.layout.outcome(outcome))
        if self.has_several:
            self._print([Text()])

    def finish(self, outcomes: Sequence[Outcome]) -> None:
        if self.has_several:
            self._print(self.layout.tally(outcomes))

    def _print(self, lines: Iterable[Text]) -> None:
        self.console.print(Text("\n").join(lines), soft_wrap=True)


class Layout:
    """Lays reports out as lines of at most `width` cells. Locations stay whole, to be clicked or copied."""

    def __init__(self, width: int | None) -> None:
        self.width = None if width is None else max(width, _NARROWEST)

    def outcome(self, outcome: Outcome) -> Iterator[Text]:
        if outcome.report is not None:
            yield from self.report(dataclasses.replace(outcome.report, assumptions=tuple(outcome.notes)))
            return
        style = SEVERITY_STYLES["error"]
        yield from self._paragraph(Text.assemble(("error", style), ": "), outcome.error or "", 2, "bold")
        if outcome.place is not None:
            yield from self._place(outcome.place, _gutter([outcome.place]), style, primary=True)

    def report(self, report: Report) -> Iterator[Text]:
        for finding in report.findings:
            yield from self.finding(finding)
            yield Text()
        for assumption in report.assumptions:
            yield from self._paragraph(Text.assemble(("note", SEVERITY_STYLES["note"]), ": "), assumption, 6)
        if report.assumptions:
            yield Text()
        yield from self._verdicts(report)

    def tally(self, outcomes: Sequence[Outcome]) -> Iterator[Text]:
        return self._paragraph(Text(), tally(outcomes), 2, "bold")

    def finding(self, finding: Finding) -> Iterator[Text]:
        style = SEVERITY_STYLES[finding.severity]
        heading = Text.assemble((f"{finding.severity}[{finding.code}]", style), ": ")
        yield from self._paragraph(heading, finding.message, 2, "bold")
        related = finding.related[:_MOST_RELATED]
        gutter = _gutter([place for place in (finding.place, *related) if place is not None])
        if finding.place is not None:
            yield from self._place(finding.place, gutter, style, primary=True)
        for place in related[:_MOST_RELATED_EXCERPTS]:
            yield from self._place(place, gutter, _FRAME_STYLE, primary=False)
        for place in related[_MOST_RELATED_EXCERPTS:]:
            yield from self._location(place, gutter, ":::", with_label=True)
        if omitted := len(finding.related) - len(related):
            yield Text.assemble((f"{' ' * gutter}::: ", _FRAME_STYLE), f"and {count(omitted, 'more place')}")
        for name, words in (("effect", finding.effect), ("help", finding.help)):
            if words:
                lead = Text.assemble((f"{' ' * gutter} = ", _FRAME_STYLE), (name, "bold"), ": ")
                yield from self._paragraph(lead, words, gutter + 5)

    def _place(self, place: Place, gutter: int, style: str, primary: bool) -> Iterator[Text]:
        bar = Text.assemble((f"{' ' * gutter} |", _FRAME_STYLE))
        lines = excerpt(place, (self.width or _WIDEST_SOURCE) - gutter - 3, 4 if primary else 2)
        yield from self._location(place, gutter, "-->" if primary else ":::", with_label=not lines)
        if not lines:
            return
        yield bar
        previous = place.line
        for line in lines:
            if line.number > previous + 1:
                yield Text("...", _FRAME_STYLE)
            previous = line.number
            code = f" {line.text}" if line.text else ""
            yield Text.assemble((f"{line.number:>{gutter}} |", _FRAME_STYLE), code)
            if not line.length and line is not lines[-1]:
                continue
            marks = Text.assemble(
                bar, " " * (1 + line.offset), (("^" if primary else "-") * max(line.length, 1), style)
            )
            if line is not lines[-1] or not place.label:
                yield marks
            elif self._fits(marks.cell_len + 1 + cell_len(printable(place.label))):
                yield Text.assemble(marks, " ", (printable(place.label), style))
            else:
                yield marks
                yield from self._paragraph(bar + " ", place.label, bar + " ", style)

    def _location(self, place: Place, gutter: int, arrow: str, with_label: bool) -> Iterator[Text]:
        line = Text.assemble((f"{' ' * gutter}{arrow} ", _FRAME_STYLE), location(place))
        if with_label and place.label:
            yield from self._paragraph(line + ": ", place.label, gutter + 4)
        else:
            yield line

    def _verdicts(self, report: Report) -> Iterator[Text]:
        severities = Counter(finding.severity for finding in report.findings)
        own = Verdict(errors=severities["error"], warnings=severities["warning"])
        verdicts = (
            report.verdicts if report.engine in report.verdicts else {report.engine: own, **report.verdicts}
        )
        parts = [
            Text.assemble((engine, "bold" if engine == report.engine else ""), ": ", _verdict(verdict))
            for engine, verdict in verdicts.items()
        ]
        together = Text(_VERDICT_GAP).join(parts)
        yield from [together] if self._fits(together.cell_len) else parts

    def _fits(self, cells: int) -> bool:
        return self.width is None or cells <= self.width

    def _paragraph(self, lead: Text, words: str, indent: int | Text, style: str = "") -> Iterator[Text]:
        """Yield `lead` and then `words`, wrapped with a hanging indent."""
        margin = Text(" " * indent) if isinstance(indent, int) else indent
        pieces = [printable(word) for word in words.split()]
        if self.width is not None:
            pieces = [part for piece in pieces for part in chop_cells(piece, self.width - margin.cell_len)]
        line, taken = lead, ""
        for piece in pieces:
            longer = f"{taken} {piece}" if taken else piece
            if self._fits(line.cell_len + cell_len(longer)):
                taken = longer
                continue
            yield _finished(line, taken, style)
            line, taken = margin, piece
        yield _finished(line, taken, style)


def _finished(lead: Text, words: str, style: str) -> Text:
    line = Text.assemble(lead, (words, style))
    line.rstrip()
    return line


def _gutter(places: Sequence[Place]) -> int:
    return max([2, *(len(str(place.end_line or place.line)) for place in places)])


def _verdict(verdict: Verdict) -> Text:
    if verdict.errors:
        text = Text.assemble((count(verdict.errors, "error"), SEVERITY_STYLES["error"]))
    else:
        text = Text.assemble(("ready", _READY_STYLE))
    if verdict.warnings:
        text.append(", ").append(count(verdict.warnings, "warning"), SEVERITY_STYLES["warning"])
    return text
