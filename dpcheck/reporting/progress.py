"""One line on a terminal that says what a long check is doing."""

from __future__ import annotations

import os
import shutil
from typing import TextIO

from dpcheck.reporting.text import printable

ERASE_LINE = "\r\x1b[K"


class ProgressLine:
    """Draws only when told to: a spinner's thread could hold a lock at the moment of a fork."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.enabled = stream.isatty() and os.environ.get("TERM") != "dumb"

    def show(self, text: str) -> None:
        if not self.enabled:
            return
        from rich.cells import cell_len

        # A line that wraps cannot be erased. Its end, which names the phase, is the part to keep.
        room = self._columns() - 1
        text = printable(text)
        while text and cell_len(text) > room:
            text = text[1:]
        self.stream.write(ERASE_LINE + text)
        self.stream.flush()

    def clear(self) -> None:
        self.show("")

    def _columns(self) -> int:
        return os.get_terminal_size(self.stream.fileno()).columns or shutil.get_terminal_size().columns
