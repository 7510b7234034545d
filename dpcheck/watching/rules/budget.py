from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.reporting.text import count
from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.watching import syntax
from dpcheck.watching.events import Counted, End
from dpcheck.watching.rules._shared import TAKES_EFFECT
from dpcheck.watching.sites import locate

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


# Opacus's own calibration stops within this of its target.
_TOLERANCE = 0.01


@loop_rule("DP763", kind="accounting", on=(Counted, End))
def budget_exceeded(loop: Loop, event: Counted | End) -> Iterator[Fault]:
    """Training spends more than the epsilon that the noise was calibrated for.

    `make_private_with_epsilon` picks the noise for a number of epochs, and nothing stops the loop there.
    Lowering the noise later, or starting from an accountant that has already spent some, has the same result.

    Example:
        private = engine.make_private_with_epsilon(
            module=model, optimizer=optimizer, data_loader=loader, max_grad_norm=1.0,
            target_epsilon=3.0, target_delta=1e-5, epochs=1,
        )
        train(*private)
        train(*private)

    Instead:
        private = engine.make_private_with_epsilon(
            module=model, optimizer=optimizer, data_loader=loader, max_grad_norm=1.0,
            target_epsilon=3.0, target_delta=1e-5, epochs=2,
        )
        train(*private)
        train(*private)
    """
    counted = event if isinstance(event, Counted) else loop.accounts.last_counted
    plan = counted.account.plan if counted else None
    if counted is None or plan is None:
        return
    account, accountant = counted.account, counted.accountant
    history = list(accountant.history)
    if isinstance(event, Counted):
        is_same = history[-1:] and history[-1][:2] == (event.noise_multiplier, event.rate)
        earlier = history.pop()[2] if is_same else 0
        history.append((event.noise_multiplier, event.rate, earlier + 1))
    steps = sum(entry[2] for entry in history)
    # Opacus rounds the rate of the loader that it makes, so that may be a little above the plan's.
    as_planned = all(
        noise >= plan.noise_multiplier and rate <= plan.rate * 1.02 for noise, rate, _ in history
    )
    if (as_planned and steps <= plan.steps) or (isinstance(event, Counted) and steps < account.next_estimate):
        return
    # Within the planned steps, the budget is rarely gone.
    account.next_estimate = steps + 1 + steps // 16 if steps > plan.steps else min(2 * steps, plan.steps + 1)
    twin = copy.copy(accountant)
    twin.history = history
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        spent = twin.get_epsilon(delta=plan.delta) if all(noise > 0 for noise, _, _ in history) else math.inf
    if spent <= plan.epsilon + _TOLERANCE:
        return
    account.plan, release = None, counted.release
    release.setup.plan = None
    yield Fault(
        f"step {steps} takes epsilon to {spent:.3g}, past the target of {plan.epsilon:.3g} "
        f"that was planned for {count(plan.steps, 'step')}",
        locate(
            (None if as_planned else loop.history.site("scheduled", release.owner), ""),
            (
                None if as_planned else loop.history.site("noise set", release.owner),
                "the noise is changed here",
            ),
            (syntax.argument(plan.site, "epochs", "steps"), "the plan is made here"),
            (plan.site, "the noise is calibrated here"),
            *((place, "this loop goes on") for place in syntax.loops(release.site)[::-1][:2]),
            (release.site, TAKES_EFFECT),
        ),
        "nothing stops the run, and it spends more with every step",
        "plan for all the epochs that are run, or stop when the budget is spent",
    )
