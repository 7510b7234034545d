"""What a rule is."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dpcheck.analysis.places import Location
from dpcheck.engines import Engine
from dpcheck.reporting.findings import Finding, Severity

if TYPE_CHECKING:
    from dpcheck.analysis.facts import Facts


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


Check = Callable[["Facts", Engine], Iterator[Fault]]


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
        for fault in self.check(facts, engine):
            yield Finding(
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


REGISTERED: dict[str, Rule] = {}


def rule(
    code: str, *, kind: str, hooks_only: bool = False, last_resort: bool = False
) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        if code in REGISTERED:
            raise ValueError(f"{check.__name__} and {REGISTERED[code].name} both have the code {code}")
        REGISTERED[code] = Rule(code, kind, check, hooks_only, last_resort)
        return check

    return register
