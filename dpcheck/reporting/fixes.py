"""What `dpcheck fix` prints, for people and as JSON."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from dpcheck.reporting import json_format
from dpcheck.reporting.findings import Report
from dpcheck.reporting.outcomes import Outcome
from dpcheck.reporting.terminal import _FRAME_STYLE, _READY_STYLE, Layout, _gutter
from dpcheck.rewrites.results import Rewrite
from dpcheck.rules import catalogue

_PASTE = (
    "No file was edited. Paste these lines into the training script, after any checkpoint of the original "
    "model is loaded. `batch` is two or more samples, and `loss_fn(model, batch)` returns their loss."
)


@dataclass(frozen=True, kw_only=True)
class FixOutcome:
    """`after` holds the fresh report, or the cause for which there is none."""

    after: Outcome
    before: Report | None = None
    rewrites: Sequence[Rewrite] = ()
    # The lines that make the same rewrites in a training script.
    script: Sequence[str] = ()


def plain_text(rewrites: Sequence[Rewrite], report: Report) -> str:
    layout = FixLayout(None)
    return "\n".join(line.plain for line in (*layout.rewrites(rewrites), *layout.report(report)))


def json_text(outcome: FixOutcome) -> str:
    target = json_format._target(outcome.after)
    before = json_format._target(dataclasses.replace(outcome.after, report=outcome.before))
    target["before"] = outcome.before and {key: before[key] for key in ("status", "findings", "verdicts")}
    target["rewrites"] = [
        {
            "kind": rewrite.kind,
            "message": rewrite.message,
            "effect": rewrite.effect,
            "changes_function": rewrite.changes_function,
            **json_format._place(rewrite.place),
            "related": [json_format._place(place) for place in rewrite.related],
            "modules": list(rewrite.modules),
        }
        for rewrite in outcome.rewrites
    ]
    target["script"] = list(outcome.script)
    return json.dumps({"version": json_format.VERSION, "targets": [target]}, indent=2)


def _without_notes_on_opacus(report: Report) -> Report:
    """The rewrites are for the bundled engine, and these notes would bury them."""
    rules = catalogue()
    kept = [f for f in report.findings if f.severity != "note" or not rules[f.code].hooks_only]
    return dataclasses.replace(report, findings=kept)


class FixLayout(Layout):
    def fix(self, outcome: FixOutcome) -> Iterator[Text]:
        before, after = outcome.before, outcome.after.report
        if before is None or after is None:
            yield from self.outcome(outcome.after)
            return
        after = _without_notes_on_opacus(after)
        if not outcome.rewrites:
            yield from self.report(after)
            yield Text()
            yield Text("Nothing needs a rewrite." if after.ok else "No rewrite applies to these errors.")
            return
        yield from self.rewrites(outcome.rewrites)
        # The report ends in its verdicts, which are shown below beside the earlier ones.
        yield from list(self.report(after))[: -len(list(self._verdicts(after)))]
        for label, report in (("before: ", before), ("after:  ", after)):
            narrower = FixLayout(self.width and self.width - len(label))
            for number, line in enumerate(narrower._verdicts(report)):
                yield Text.assemble((" " * len(label) if number else label, "bold"), line)
        yield Text()
        yield from self._paragraph(Text(), _PASTE if after.ok else f"Errors remain. {_PASTE}", 0)
        yield Text()
        # Neither indented nor wrapped, so that they run as they are copied.
        yield from (Text(line, "cyan") for line in outcome.script)

    def rewrites(self, rewrites: Sequence[Rewrite]) -> Iterator[Text]:
        for rewrite in rewrites:
            heading = Text.assemble((f"rewrite[{rewrite.kind}]", _READY_STYLE), ": ")
            yield from self._paragraph(heading, rewrite.message, 2, "bold")
            gutter = _gutter([place for place in (rewrite.place, *rewrite.related) if place])
            if rewrite.place:
                yield from self._place(rewrite.place, gutter, _READY_STYLE, primary=True)
            for place in rewrite.related:
                yield from self._location(place, gutter, ":::", with_label=False)
            function = "changed" if rewrite.changes_function else "kept"
            for name, words in (("function", function), ("effect", rewrite.effect)):
                lead = Text.assemble((f"{' ' * gutter} = ", _FRAME_STYLE), (name, "bold"), ": ")
                yield from self._paragraph(lead, words, gutter + 5)
            yield Text()
