"""Exact clipped per-sample gradients. This package imports nothing from `dpcheck`."""

from dpcheck_engine._base.errors import (
    BudgetExceededError,
    CheckpointError,
    LoopFallbackWarning,
    StateLeakError,
)
from dpcheck_engine.mechanism.gradients import ClippedGradients, clipped_gradients
from dpcheck_engine.training.federation import Federation
from dpcheck_engine.training.private_training import PrivateTraining

__all__ = [
    "BudgetExceededError",
    "CheckpointError",
    "ClippedGradients",
    "Federation",
    "LoopFallbackWarning",
    "PrivateTraining",
    "StateLeakError",
    "clipped_gradients",
]
