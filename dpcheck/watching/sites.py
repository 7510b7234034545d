"""The script's lines at which things happened, and the location that a finding makes of them."""

from __future__ import annotations

import dataclasses
import sys

from dpcheck.analysis.places import Location
from dpcheck.reporting.findings import Place
from dpcheck.tracing.sources import Stack

Site = Stack | Place | None

_MOST_PLACES = 9


def here() -> Stack:
    return Stack.capture(sys._getframe(1))


def places_of(site: Site) -> list[Place]:
    """Return the script's own lines, from the innermost outwards."""
    if not isinstance(site, Stack):
        return [site] if site else []
    return [frame.place() for frame in site.frames if frame.author == "user"]


def place_of(site: Site) -> Place | None:
    return site.user_place() if isinstance(site, Stack) else site


def locate(*entries: tuple[Site, str]) -> Location:
    """Take the first known site as the cause, and the others, with their labels, as related places."""
    found = [(place_of(site), label) for site, label in entries]
    # A cause inside a helper may be right for all of its callers but one.
    cause = next((places for site, _ in entries if (places := places_of(site))), [])
    found += [(caller, "called from here") for caller in cause[1:2]]
    shown: dict[tuple[str, int], Place] = {}
    for place, label in found:
        if place is not None and (place.file, place.line) not in shown:
            shown[place.file, place.line] = dataclasses.replace(place, label=label if shown else "")
    places = list(shown.values())[:_MOST_PLACES]
    return Location(places[0], tuple(places[1:])) if places else Location()
