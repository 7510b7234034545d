from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.watching import syntax
from dpcheck.watching.events import Release
from dpcheck.watching.rules._shared import TAKES_EFFECT
from dpcheck.watching.sites import locate

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


@loop_rule("DP703", kind="unprotected", on=(Release,))
def no_noise(loop: Loop, release: Release) -> Iterator[Fault]:
    """A private step adds no noise.

    With a noise multiplier of zero, epsilon is infinite from that step on.

    Example:
        train(*make_private(noise_multiplier=0.0))

    Instead:
        train(*make_private(noise_multiplier=0.8))
    """
    if release.noise_multiplier <= 0:
        at = locate(
            (loop.history.site("noise set", release.owner), ""),
            (
                syntax.argument(release.setup.site, "noise_multiplier") or release.setup.site,
                "the noise is chosen here",
            ),
            (release.site, TAKES_EFFECT),
        )
        yield Fault(
            "the noise multiplier is zero", at, "epsilon is infinite", "use a positive one at every step"
        )
