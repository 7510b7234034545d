"""Exact clipped per-sample gradients. This package imports nothing from `dpcheck`."""

from dpcheck_engine._errors import LoopFallbackWarning, StateLeakError
from dpcheck_engine._gradients.api import ClippedGradients, clipped_gradients

__all__ = ["ClippedGradients", "LoopFallbackWarning", "StateLeakError", "clipped_gradients"]
