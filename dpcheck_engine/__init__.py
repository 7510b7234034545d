"""Exact clipped per-sample gradients. This package imports nothing from `dpcheck`."""

from dpcheck_engine._errors import LoopFallbackWarning, StateLeakError
from dpcheck_engine._gradients.api import ClippedGradients, clipped_gradients
from dpcheck_engine.training.errors import BudgetExceededError, CheckpointError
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
