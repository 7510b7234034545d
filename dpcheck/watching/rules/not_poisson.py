from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.watching import syntax
from dpcheck.watching.events import End, Release, Sizes
from dpcheck.watching.labels import Sample
from dpcheck.watching.rules._shared import TAKES_EFFECT, is_everything
from dpcheck.watching.sites import locate

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


# How unlikely a run of equal sizes must be under Poisson sampling, during training and at its end.
_UNLIKELY, _UNLIKELY_AT_END = 1e-6, 1e-3
_EFFECT = "the accountant assumes Poisson sampling, so its epsilon is too low"


@loop_rule("DP751", kind="sampling", on=(Release, End))
def not_poisson_sampled(loop: Loop, event: Release | End) -> Iterator[Fault]:
    """A private step's batch is not a Poisson sample of the private records.

    The loop iterates the original loader, or has `poisson_sampling=False`, or slices batches by hand. A
    sampler that dpcheck does not know is judged by its sizes, which under Poisson sampling vary. A batch of
    all the records is a sample at rate 1.

    Example:
        model, optimizer, _ = make_private()
        train(model, optimizer, loader)

    Instead:
        model, optimizer, private_loader = make_private()
        train(model, optimizer, private_loader)
    """
    if isinstance(event, End):
        release = loop.accounts.last_release
        if release and event.complete and release.setup.stray and not release.setup.has_proper_sample:
            yield _fault(
                release.setup.stray, release, "the steps use other records than the private loader's"
            )
        for sizes in loop.samples.sizes.values():
            if sizes.last and release and _chance(sizes.counts, sizes.last.records.size) < _UNLIKELY_AT_END:
                yield _fault(
                    sizes.last, release, "the batches have a fixed size, so they are not Poisson samples"
                )
        return
    if event.step is None:
        return
    setup = event.setup
    setup.has_proper_sample |= bool(event.samples)
    if not event.samples:
        # Public records may go through the private optimizer first.
        setup.stray = next((sample for each in event.passes for sample in each.samples), setup.stray)
    for sample in event.samples:
        if sample.rate is not None or is_everything(sample, setup):
            continue
        if sample.epoch and sample.epoch.has_fixed_batches:
            yield _fault(sample, event, "the batches come from a loader that does not sample by Poisson")
        elif sample.releases == 0:
            sizes = loop.samples.sizes.setdefault(setup.records or sample.records, Sizes())
            sizes.counts[sample.rows] += 1
            sizes.last = dataclasses.replace(sample, records=sample.records, epoch=sample.epoch)
            if _chance(sizes.counts, (setup.records or sample.records).size) < _UNLIKELY:
                yield _fault(sample, event, "the batches have a fixed size, so they are not Poisson samples")


def _chance(counts: Counter[int], records: int) -> float:
    """Bound the chance that Poisson sampling gives one size as often as the commonest one came."""
    ((size, times),), total = counts.most_common(1), counts.total()
    variance = size * (1 - size / records) if size < records else size
    if variance < 1 or times < 3:
        return 1.0
    ways = math.lgamma(total + 1) - math.lgamma(times + 1) - math.lgamma(total - times + 1)
    return math.exp(min(0.0, ways - (times - 1) * math.log(2 * math.pi * variance) / 2))


def _fault(sample: Sample, release: Release, message: str) -> Fault:
    site = release.setup.site
    option = syntax.argument(site, "poisson_sampling")
    at = locate(
        (option, ""),
        (sample.site, "the batches are drawn here"),
        *((place, "in this loop") for place in syntax.loops(sample.site)[:1]),
        (sample.epoch.loader_built if sample.epoch else None, "the loader is built here"),
        (site, "the optimizer is made private here"),
        (release.site, TAKES_EFFECT),
    )
    remedy = (
        "leave poisson_sampling on"
        if option
        else "iterate the loader that make_private returns, or a DPDataLoader"
    )
    return Fault(message, at, _EFFECT, remedy)
