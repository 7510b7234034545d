"""State that a snapshot cannot copy, or not cheaply: iterators and large arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from dpcheck_engine._base.nested import is_array
from dpcheck_engine._base.reach import Reach, Table

# From this size on, an array is made read-only instead of being copied and compared after each pass.
LARGE_ARRAY_BYTES = 1 << 24


class Rewindable:
    """Stands in for an iterator, such as `itertools.count()`. Its whole state is a position in a list."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source, self.drawn, self.place = source, list[Any](), {"position": 0}
        self.holders = 0

    def __iter__(self) -> Rewindable:
        return self

    def __next__(self) -> Any:
        if self.place["position"] == len(self.drawn):
            self.drawn.append(next(self.source))
        self.place["position"] += 1
        return self.drawn[self.place["position"] - 1]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "source"), name)

    def settled(self) -> Any:
        """Return the iterator itself, unless a pass that was undone has drawn ahead."""
        del self.drawn[: self.place["position"]]
        self.place["position"] = 0
        return self if self.drawn else self.source


@contextlib.contextmanager
def held_still(reach: Reach) -> Iterator[list[str]]:
    """Enter before the snapshot is taken. Yields the names of the arrays that cannot be written."""
    stand_ins: dict[int, Rewindable] = {}
    locked = [
        held
        for held in reach.arrays
        if is_array(held.live) and held.live.nbytes >= LARGE_ARRAY_BYTES and held.live.flags.writeable
    ]
    try:
        for table, key in reach.iterators:
            source = dict(table.live.items())[key]
            if id(source) not in stand_ins:
                own = stand_ins[id(source)] = source if type(source) is Rewindable else Rewindable(source)
                own.holders += 1
                reach.tables.append(Table(f"{table.prefix}{key}.", own.place, table.owner))
            table.live[key] = stand_ins[id(source)]
        for held in locked:
            held.live.flags.writeable = False
        yield [held.name for held in locked]
    finally:
        # A view can be unlocked only after its base.
        for held in sorted(locked, key=lambda held: held.live.base is not None):
            held.live.flags.writeable = True
        for own in stand_ins.values():
            own.holders -= 1
        for table, key in reach.iterators:
            if type(now := dict(table.live.items()).get(key)) is Rewindable and not now.holders:
                table.live[key] = now.settled()
