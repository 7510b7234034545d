"""What a rule is."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dpcheck.analysis.places import Location
from dpcheck.engines import Engine
from dpcheck.reporting.findings import Finding, Severity

if TYPE_CHECKING:
    from dpcheck.analysis.facts import Facts
    from dpcheck.watching.loop import Loop


@dataclass(frozen=True)
class Fault:
    """A finding, less what its rule adds."""

    message: str
    at: Location
    effect: str = ""
    help: str = ""
    severity: Severity = "error"
    modules: Sequence[str] = ()
    parameters: Sequence[str] = ()


Check = Callable[[Any, Any], Iterator[Fault]]


@dataclass(frozen=True)
class Rule:
    code: str
    kind: str
    check: Check
    # It is about module hooks, and says nothing of an engine that has none.
    hooks_only: bool
    # It runs only when no other rule found an error.
    last_resort: bool

    @property
    def name(self) -> str:
        return self.check.__name__.replace("_", "-")

    @property
    def sections(self) -> tuple[str, str, str]:
        """The docstring's prose, its faulty example, and the code that mends the example."""
        parts = re.split(r"^(?:Example|Instead):\n", inspect.getdoc(self.check) or "", flags=re.MULTILINE)
        prose, example, instead = (textwrap.dedent(part).strip() for part in [*parts, "", ""][:3])
        return prose, example, instead

    @property
    def explanation(self) -> str:
        prose, example, instead = self.sections
        return f"{prose}\n\nExample:\n\n```python\n{example}\n```\n\nInstead:\n\n```python\n{instead}\n```"

    def apply(self, facts: Facts, engine: Engine) -> Iterator[Finding]:
        if self.hooks_only and not engine.uses_hooks:
            return
        yield from map(self.finding, self.check(facts, engine))

    def finding(self, fault: Fault) -> Finding:
        return Finding(
            code=self.code,
            kind=self.kind,
            severity=fault.severity,
            message=fault.message,
            place=fault.at.place,
            related=fault.at.related,
            effect=fault.effect,
            help=fault.help,
            modules=tuple(dict.fromkeys(fault.modules)),
            parameters=tuple(dict.fromkeys(fault.parameters)),
        )


@dataclass(frozen=True)
class LoopRule(Rule):
    """An invariant of a training loop. Its check takes the loop and one event, of one of these types."""

    events: tuple[type, ...]

    def apply(self, facts: Facts, engine: Engine) -> Iterator[Finding]:
        """A model alone has no loop to find fault with."""
        return iter(())

    def judge(self, loop: Loop, event: object) -> Iterator[Finding]:
        return map(self.finding, self.check(loop, event))


REGISTERED: dict[str, Rule] = {}


def _register(new: Rule) -> Check:
    if new.code in REGISTERED:
        raise ValueError(f"{new.name} and {REGISTERED[new.code].name} both have the code {new.code}")
    REGISTERED[new.code] = new
    return new.check


def rule(
    code: str, *, kind: str, hooks_only: bool = False, last_resort: bool = False
) -> Callable[[Check], Check]:
    return lambda check: _register(Rule(code, kind, check, hooks_only, last_resort))


def loop_rule(code: str, *, kind: str, on: tuple[type, ...]) -> Callable[[Check], Check]:
    return lambda check: _register(LoopRule(code, kind, check, False, False, on))
