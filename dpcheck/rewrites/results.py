"""What `fix` returns and raises. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dpcheck.errors import CannotCheckError
from dpcheck.reporting.findings import Place, Report
from dpcheck.subject import LossFunction

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Rewrite:
    """One change, however many layers it was made to.

    Attributes:
        kind: Such as "group-norm" or "embedding-max-norm".
        message: What changed.
        effect: What follows from it.
        changes_function: Whether the loss or its gradient in training mode may now differ.
        modules: The names of the changed modules.
        place: Where the first of them was built or called, where that is known.
        related: Further places.
    """

    kind: str
    message: str
    effect: str
    changes_function: bool
    modules: tuple[str, ...] = ()
    place: Place | None = None
    related: tuple[Place, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class FixResult:
    """The model and loss to train with, what was changed, and a fresh check for the bundled engine."""

    model: torch.nn.Module = field(repr=False)
    loss_fn: LossFunction = field(repr=False)
    rewrites: list[Rewrite]
    report: Report

    def __str__(self) -> str:
        from dpcheck.reporting.fixes import plain_text

        return plain_text(self.rewrites, self.report)


class CannotFixError(CannotCheckError):
    """A rewrite broke the model or failed its verification, and every change was undone."""
