from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.watching import syntax
from dpcheck.watching.events import Release
from dpcheck.watching.rules._shared import seedings
from dpcheck.watching.sites import locate

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


# A process that replays another does so from its start.
_MOST_CLAIMS = 256


@loop_rule("DP764", kind="accounting", on=(Release,))
def noise_repeats(loop: Loop, release: Release) -> Iterator[Fault]:
    """A step adds the same noise as an earlier one.

    The difference of the two updates then has no noise at all. It happens when a generator is given the same
    seed again: on a resume, in each epoch or round, or in each of several processes. A fixed seed that is set
    once repeats nothing within the run.

    Example:
        private = make_private()
        for _ in range(2):
            torch.manual_seed(0)
            train(*private)

    Instead:
        private = make_private()
        torch.manual_seed(0)
        for _ in range(2):
            train(*private)
    """
    if release.noise is None:
        return
    is_repeat = loop.noise_states.add(release.noise)
    if (
        not is_repeat
        and loop.exchange.is_due(release.setup.releases)
        and loop.session.journal.private_steps < _MOST_CLAIMS
    ):
        key = f"noise-{release.noise}"
        is_repeat = not loop.exchange.is_first_among_processes(loop.session.folder, key)
    if is_repeat:
        loop.noise_repeats = True
        site = release.setup.site
        causes = (
            seedings(loop, release.generator, site)
            if release.step
            else [(syntax.argument(site, "seed") or site, "")]
        )
        yield Fault(
            "this seed makes a step add the same noise as an earlier one",
            locate(*causes, (release.site, "the noise is added here")),
            "the noise cancels between the two, so epsilon does not hold",
            "seed the noise once or not at all, and on a resume let it go on from a new state",
        )
