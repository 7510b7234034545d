"""Turns a target on the command line into a `Subject`.

`targets`, `inputs` and `isolated` import no torch, so the command line can use them before it needs it.
"""
