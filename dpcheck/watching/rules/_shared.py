"""What several rules for loops need."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dpcheck.watching import syntax
from dpcheck.watching.events import Setup
from dpcheck.watching.labels import Sample
from dpcheck.watching.sites import Site

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop

TAKES_EFFECT = "it takes effect here"


def is_everything(sample: Sample, setup: Setup) -> bool:
    """Tell whether a batch holds all the records, so that nothing about it is random."""
    if sample.rate is not None:
        return sample.rate >= 1
    return sample.rows >= (setup.records or sample.records).size


def seedings(loop: Loop, generator: Any, *given_at: Site) -> list[tuple[Site, str]]:
    """Return the lines that set the state of a generator, or of torch's own if that is `None`."""
    if generator is None or loop.fingerprints.is_default(generator):
        return [(loop.seeded, "the seed is set here")]
    passed = [syntax.argument(site, "generator", "noise_generator") or site for site in given_at]
    return [
        *((place, "the generator is seeded here") for place in syntax.generator_seedings(*given_at)),
        *((place, "the generator is passed here") for place in passed),
    ]
