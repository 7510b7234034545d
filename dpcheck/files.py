"""Reads text as people save it, and writes files so that a failure leaves the old one whole."""

from __future__ import annotations

import codecs
import os
import secrets
import shutil
from pathlib import Path

# Notepad and Windows PowerShell write these.
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def encoding_of(content: bytes) -> str:
    return next((encoding for mark, encoding in _MARKS.items() if content.startswith(mark)), "utf-8")


def decode(content: bytes) -> str:
    """Return the text with plain newlines and no byte-order mark. Raises `ValueError`, naming the line."""
    try:
        text = content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8: save the file in that encoding") from error
    if "\0" in text:
        raise ValueError("it is not UTF-8 text: save the file in that encoding")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file in one step, keeping its permissions and any link to it. Raises `OSError`."""
    if path.is_relative_to("/dev") or (path.exists() and not path.is_file()):
        # A device or a pipe can be written to, but must not be replaced.
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".dpcheck-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
