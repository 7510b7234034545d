"""Turns the loss that a loop computes inline into a function, for the model rules to run."""
