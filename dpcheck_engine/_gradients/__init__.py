"""Clipped per-sample gradients. `api` is the way in, and docs/engine.md is the map."""
