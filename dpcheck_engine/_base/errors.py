"""The warnings and failures that a training script may want to catch."""

from __future__ import annotations

from collections.abc import Iterable


class LoopFallbackWarning(UserWarning):
    """Samples were run one at a time. The result is the same, and slower to come."""


class StateLeakError(RuntimeError):
    """The model writes data into its state, where no clipping or noise protects it.

    Attributes:
        names: The parameters, buffers and attributes that were written, sorted.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(sorted(names))
        super().__init__(self.names)

    def __str__(self) -> str:
        shown = ", ".join(f"`{name}`" for name in self.names[:5])
        more = f" and {len(self.names) - 5} more" if len(self.names) > 5 else ""
        return (
            f"the model writes data into {shown}{more}, where no clipping or noise protects it. "
            "Replace or freeze the layer that does so. The model's state is unchanged."
        )


class BudgetExceededError(RuntimeError):
    """Going on would pass `target_epsilon`. Nothing was drawn, changed or counted."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, does not fit this run, or could not be read back. Nothing was changed."""
