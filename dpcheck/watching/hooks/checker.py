"""The checker's own runs, which a script may ask for, are none of its training."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from dpcheck.watching.loop import Loop
from dpcheck.witness.bench import Bench


def install(loop: Loop) -> None:
    borrowed, thread = Bench.borrowed, loop.session.thread

    @contextlib.contextmanager
    def unobserved(bench: Bench) -> Iterator[None]:
        thread.quiet += 1
        try:
            with loop.flow.blinded(), borrowed(bench):
                yield
        finally:
            thread.quiet -= 1

    loop.session.patches.replace(Bench, "borrowed", unobserved)
