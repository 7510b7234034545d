"""Sampling, clipping, noise and accounting, and the object that binds them."""
