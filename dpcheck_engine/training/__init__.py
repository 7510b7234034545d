"""Sampling, noise and accounting around the clipped sums. `dpcheck_engine` exports what is public."""
