"""The last line at which each kind of thing was done to an object, in case it turns out to be a cause."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from dpcheck.tracing.sources import Stack
from dpcheck.watching.labels import clock
from dpcheck.watching.sites import here
from dpcheck.watching.tables import IdTable

Deed = Literal[
    "built",
    "added",  # To an optimizer, in a later group.
    "toggled",  # `requires_grad`, or a wrapper's hooks.
    "overwritten",
    "converted",  # To another device or type.
    "loaded",
    "cleared",
    "evaluated",
    "replicated",
    "wrapped",
    "bound set",
    "noise set",
    "scheduled",
    "replaced",  # A loader, by one with this sampler.
    "hook set",
]


class History:
    def __init__(self) -> None:
        self._deeds: IdTable[dict[Deed, tuple[int, Stack]]] = IdTable()

    def note(self, subject: object, deed: Deed, site: Stack | None = None) -> None:
        self._deeds.setdefault(subject, {})[deed] = clock(), site or here()

    def _latest(self, subjects: Iterable[object], deed: Deed) -> tuple[int, Stack | None]:
        found = (deeds[deed] for subject in subjects if deed in (deeds := self._deeds.get(subject) or {}))
        return max(found, key=lambda entry: entry[0], default=(0, None))

    def site(self, deed: Deed, *subjects: object, after: int = 0) -> Stack | None:
        time, site = self._latest(subjects, deed)
        return site if time > after else None

    def time(self, deed: Deed, *subjects: object) -> int:
        return self._latest(subjects, deed)[0]
