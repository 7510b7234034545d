from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.watching import syntax
from dpcheck.watching.events import Release
from dpcheck.watching.rules._shared import is_everything, seedings
from dpcheck.watching.sites import locate

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


@loop_rule("DP752", kind="sampling", on=(Release,))
def sample_reused(loop: Loop, release: Release) -> Iterator[Fault]:
    """One sample is used for more than one step.

    The accountant assumes a fresh, secret sample for each. Several steps on one batch, batches kept in a list
    for later epochs, and a sampler that is seeded again all break that.

    Example:
        model, optimizer, loader = make_private()
        batches = list(loader)
        train(model, optimizer, batches)
        train(model, optimizer, batches)

    Instead:
        model, optimizer, loader = make_private()
        train(model, optimizer, loader)
        train(model, optimizer, loader)
    """
    effect = "the accountant counts independent samples, so its epsilon is too low"
    for sample in release.samples:
        if is_everything(sample, release.setup) or (sample.epoch and sample.epoch.has_fixed_batches):
            continue
        drawn = sample.drawn
        if sample.releases:
            own = syntax.loops(sample.site)
            repeats = [place for place in syntax.loops(release.site) if place not in own]
            at = locate(
                *((place, "or this loop") for place in repeats[:2]),
                (release.site, "it is used again here"),
                *((place, "this replays the first pass") for place in syntax.mentions(sample.site, "cycle")),
                (sample.site, "it is drawn here"),
                (sample.differentiated, "the backward pass runs here"),
            )
            yield Fault("one sample is used for several steps", at, effect, "draw a new batch for every step")
        elif drawn and drawn.state is not None:
            # The same draws pick the same records only from the same dataset.
            is_repeat = loop.sampler_states.add(drawn.state ^ sample.records.digest)
            # Where the noise repeats as well, that finding has the same cause.
            if is_repeat and (
                release.noise is None or (release.noise not in loop.noise_states and not loop.noise_repeats)
            ):
                at = locate(
                    *seedings(loop, drawn.generator, drawn.loader_built, drawn.sampler_built),
                    (sample.site, "the sample is drawn here"),
                )
                yield Fault(
                    "the sampler repeats an earlier sample",
                    at,
                    effect,
                    "seed the sampler once, or not at all",
                )
