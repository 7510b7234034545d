from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.reporting.text import count
from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.watching import syntax
from dpcheck.watching.events import Counted
from dpcheck.watching.rules._shared import TAKES_EFFECT
from dpcheck.watching.sites import locate

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


@loop_rule("DP761", kind="accounting", on=(Counted,))
def releases_forgotten(loop: Loop, event: Counted) -> Iterator[Fault]:
    """Training goes on under an accountant that lacks earlier steps on the same records.

    The causes are a resume that loads only the weights, a new engine for each round, and going back to an
    earlier checkpoint, which refunds nothing. A run from fresh weights may have an accountant of its own.

    Example:
        for _ in range(2):
            engine = PrivacyEngine()
            private = make_private()
            train(*private)
            private[0].to_standard_module()

    Instead:
        for _ in range(2):
            private = make_private()
            train(*private)
            private[0].to_standard_module()
    """
    if event.held >= event.owed:
        return
    history, release = loop.history, event.release
    built, loaded = (history.site(deed, event.accountant) for deed in ("built", "loaded"))
    is_same = event.account.has_counted
    emptied = syntax.mentions(release.site, "history") if is_same and loaded is None else []
    # Weights that were loaded after the accountant was made are a resume, and otherwise it is the news.
    resumed = history.site("overwritten", *release.parameters, after=history.time("built", event.accountant))
    yield Fault(
        f"the accountant holds {count(event.held, 'step')}, but these records have been through {event.owed}",
        locate(
            (loaded, ""),
            *((place, "its history is used here") for place in emptied),
            (resumed, "the weights are loaded here, without the accountant"),
            (built, "the accountant starts from nothing here"),
            (history.site("overwritten", *release.parameters), "the weights are loaded here"),
            (
                history.site("loaded", getattr(release.owner, "original_optimizer", None)),
                "the optimizer is loaded here",
            ),
            (release.setup.site, "training is made private here"),
            (release.site, TAKES_EFFECT),
        ),
        "the reported epsilon is too low",
        "keep one engine for each dataset, and save and load its accountant along with the weights",
    )
