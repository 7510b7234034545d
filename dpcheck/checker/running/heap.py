"""Memory that a check has freed."""

import ctypes
import sys


def hand_back_free_memory() -> None:
    """glibc keeps what was freed, in pieces that tensors of other sizes could only partly reuse."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
