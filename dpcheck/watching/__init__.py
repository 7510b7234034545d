"""Observes a live training loop.

`hooks` turn calls of torch and the engines into `events`, `flow` follows which batch each tensor came
from, `inline` gives the model rules the loss that the loop wrote, and `rules` judge the events.
"""
