from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.reporting.text import count
from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.watching import syntax
from dpcheck.watching.events import Counted, End
from dpcheck.watching.rules._shared import TAKES_EFFECT, is_everything
from dpcheck.watching.sites import Site, locate, place_of

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


@loop_rule("DP762", kind="accounting", on=(Counted, End))
def steps_miscounted(loop: Loop, event: Counted | End) -> Iterator[Fault]:
    """The accountant counts other steps than those that are taken.

    It is given a lower sample rate or more noise than the step has, or it misses steps: it was never
    attached, or `attach_step_hook` put another hook in its place.

    Example:
        model, optimizer, loader = make_private()
        optimizer.attach_step_hook(lambda optimizer: print("stepped"))
        train(model, optimizer, loader)

    Instead:
        model, optimizer, loader = make_private()
        account = optimizer.step_hook
        optimizer.attach_step_hook(lambda optimizer: (account(optimizer), print("stepped")))
        train(model, optimizer, loader)
    """
    if isinstance(event, End):
        yield from _missed(loop, event)
        return
    release, account = event.release, event.account
    if release.step is None:
        return
    if event.noise_multiplier > release.noise_multiplier * (1 + 1e-6):
        message = (
            f"the accountant counts a noise multiplier of {event.noise_multiplier:.3g}, "
            f"but the step has {release.noise_multiplier:.3g}"
        )
        yield _fault(
            loop, event, message, (loop.history.site("noise set", release.owner), "the noise is changed here")
        )
    for sample in release.samples:
        size = (release.setup.records or sample.records).size
        rate = 1.0 if is_everything(sample, release.setup) else sample.rate
        if rate is None and not (sample.epoch and sample.epoch.has_fixed_batches):
            account.rows += sample.rows
            account.expected_rows += event.rate * size
            is_beyond_chance = account.rows > account.expected_rows + 6 * math.sqrt(account.expected_rows) + 6
            rate = (
                event.rate * account.rows / account.expected_rows
                if is_beyond_chance and account.expected_rows
                else None
            )
        if rate is not None and rate > event.rate * (1 + 1e-3):
            message = (
                f"the accountant counts a sample rate of {event.rate:.3g}, but the real one is {rate:.3g}"
            )
            built = sample.drawn.sampler_built if sample.drawn else None
            yield _fault(
                loop,
                event,
                message,
                (built, "the sampler is built here"),
                (sample.site, "the records are drawn here"),
            )


def _fault(loop: Loop, event: Counted, message: str, *others: tuple[Site, str]) -> Fault:
    attached = loop.history.site("hook set", event.release.owner)
    by_hand = event.site if place_of(event.site) != place_of(event.release.site) else None
    at = locate(
        (by_hand, ""),
        (syntax.argument(attached, "sample_rate") or attached, "the accountant is attached here"),
        *others,
        (event.release.site, TAKES_EFFECT),
    )
    return Fault(
        message,
        at,
        "the reported epsilon is too low",
        "give the accountant the sampler's own rate and the optimizer's own noise",
    )


def _missed(loop: Loop, end: End) -> Iterator[Fault]:
    accounts, steps = loop.accounts, loop.session.journal.private_steps
    release, held = accounts.last_release, max(accounts.counted, accounts.asked.held)
    # Epsilon was only ever taken from an accountant other than the one that counts.
    last = accounts.last_counted
    if (
        accounts.asked.site
        and not accounts.asked.held
        and last
        and last.accountant is not accounts.asked.accountant
    ):
        held = 0
    # A script that counts by hand may do so at the end of an epoch, which a stopped run has not reached.
    was_attached = release is not None and release.setup.was_attached
    if release is None or held >= steps or not (end.complete or (was_attached and held < steps - 1)):
        return
    if not accounts.counted and accounts.asked.site is None and not was_attached:
        loop.session.assume("no accountant of Opacus's counts the steps, so the accounting was not checked")
        return
    yield Fault(
        f"the accountant counts {held} of {count(steps, 'private step')}",
        locate(
            (loop.history.site("hook set", release.owner), ""),
            (last.site if last else None, "it counts here"),
            (loop.history.site("built", accounts.asked.accountant), "it is built here"),
            (release.setup.site, "the optimizer is made private here"),
            (accounts.asked.site, "it is asked for epsilon here"),
            (release.site, "the steps are taken here"),
        ),
        "the reported epsilon is too low",
        "count every step, as the hook from accountant.get_optimizer_hook_fn does",
    )
