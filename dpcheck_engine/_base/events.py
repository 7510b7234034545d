"""Lets a watcher hear of what `PrivateGradients` does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple


class Event(NamedTuple):
    """During a "setup", `gradients` is not yet complete, and only the other fields can be read."""

    kind: Literal["setup", "release", "load"]
    gradients: Any
    model: Any
    optimizer: Any
    dataset: Any
    seed: int | None


# Each is entered before the event, and left after it, with its exception if it failed.
listeners: list[Callable[[Event], contextlib.AbstractContextManager[object]]] = []


@contextlib.contextmanager
def announced(event: Event) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for listener in listeners:
            stack.enter_context(listener(event))
        yield
