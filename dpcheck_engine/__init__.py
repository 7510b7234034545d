"""Exact clipped per-sample gradients. This package imports nothing from `dpcheck`."""
