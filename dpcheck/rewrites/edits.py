"""What a rewrite proposes for one layer: an edit, or advice where no edit would be honest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Change:
    """Layers with equal changes are reported together. `message` has `{}` where their names go."""

    kind: str
    message: str
    effect: str
    changes_function: bool


@dataclass(frozen=True)
class Edit:
    change: Change
    apply: Callable[[], None]


@dataclass(frozen=True)
class Advice:
    """Takes the place of the help in the errors that the layer still causes."""

    text: str
