"""Remembers where each module was built: for a layer in an `nn.Sequential`, that is its only line."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

from dpcheck.tracing.sources import Stack

if TYPE_CHECKING:
    from torch import nn

# By id, because a module may define `__eq__` and so be unhashable.
_births: dict[int, Stack] = {}


@contextlib.contextmanager
def recording_births() -> Iterator[None]:
    # Rules read births, and listing the rules must not load torch.
    from torch import nn

    original = nn.Module.__init__

    @functools.wraps(original)
    def initialise(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        frame = sys._getframe(1)
        # The module's own chain of constructors is not where it was asked for.
        while frame.f_back and frame.f_code.co_name == "__init__" and _first_argument(frame) is module:
            frame = frame.f_back
        _births[id(module)] = Stack.capture(frame)
        weakref.finalize(module, _births.pop, id(module), None)

    with mock.patch.object(nn.Module, "__init__", initialise):
        yield


def _first_argument(frame: Any) -> object:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def birth_of(module: nn.Module) -> Stack:
    """Return the stack that built `module`, which is empty if that was not recorded."""
    return _births.get(id(module), Stack())
