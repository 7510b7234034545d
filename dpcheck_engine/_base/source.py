"""Finds the user's own line behind an exception."""

from __future__ import annotations

import inspect
import os
import sysconfig
import traceback
from pathlib import Path
from typing import Any

import torch

Source = tuple[str, int]

_NEVER = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}", "<frozen")


def source_of(errors: list[BaseException], loss_fn: Any) -> Source | None:
    """Return the innermost line of the user's code, else of a library, else where the loss is defined."""
    places = [
        (frame.f_code.co_filename, line)
        for error in errors
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__)))
        if not frame.f_code.co_filename.startswith(_NEVER)
    ]
    standard = sysconfig.get_path("stdlib") + os.sep
    own = [place for place in places if not _installed(place[0]) and not place[0].startswith(standard)]
    if found := own or [place for place in places if _installed(place[0])]:
        return found[0]
    code = getattr(inspect.unwrap(getattr(loss_fn, "func", loss_fn)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None


def _installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
