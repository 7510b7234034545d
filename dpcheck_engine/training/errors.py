"""The failures that a training script may want to catch."""

from __future__ import annotations


class BudgetExceededError(RuntimeError):
    """Going on would pass `target_epsilon`. Nothing was drawn, changed or counted."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, does not fit this run, or could not be read back. Nothing was changed."""
