"""Path patterns, which are written as in `.gitignore`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from dpcheck.reporting.text import beneath


class PathPatterns:
    def __init__(self, base: Path, patterns: Sequence[str]) -> None:
        self.base = base
        # Git reads a backslash as an escape and `./` as a name, where people mean a separator and the base.
        written = [pattern.replace("\\", "/") for pattern in patterns]
        self._spec = GitIgnoreSpec.from_lines(text[1:] if text.startswith("./") else text for text in written)

    def matches(self, path: str, *, is_directory: bool = False) -> bool:
        relative = beneath(path, self.base)
        return relative is not None and self.matches_relative(relative.as_posix() + "/" * is_directory)

    def matches_relative(self, path: str) -> bool:
        return self._spec.match_file(path)
