"""Makes paths short, and text from users' code safe to print."""

from __future__ import annotations

import os
import unicodedata
from pathlib import Path

from dpcheck.reporting.findings import Place

# Control characters, direction overrides, undecodable bytes, and line and paragraph separators.
_UNPRINTABLE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNPRINTABLE else character
        for character in text
    )


def display_path(file: str) -> str:
    """Return `file` relative to the working directory if it lies beneath it."""
    try:
        here = Path.cwd()
    except FileNotFoundError:
        return file
    if os.path.isabs(file):
        # The working directory has its links resolved, and the path may not.
        for path in (Path(file), Path(os.path.realpath(file))):
            if path.is_relative_to(here):
                return str(path.relative_to(here))
    return file


def location(place: Place) -> str:
    column = "" if place.column is None else f":{place.column}"
    return printable(f"{display_path(place.file)}:{place.line}{column}")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
