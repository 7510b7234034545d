from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.engines import Engine
from dpcheck.rules._rule import Fault, rule
from dpcheck.rules._wording import listed, owner_of

if TYPE_CHECKING:
    from dpcheck.analysis.facts import Facts


@rule("DP303", kind="state-leak", last_resort=True)
def state_refused(facts: Facts, engine: Engine) -> Iterator[Fault]:
    """The bundled engine refuses the model for writing data into its state.

    The engine keeps its own watch on the model's state, so that its guarantee does not rest on the checker.
    This is what it refuses beyond DP301 and DP302.

    Example:
        # With --engine dpcheck
        def loss_fn(model, batch):
            x, y = batch
            model.seen = getattr(model, "seen", 0) + x.sum()
            return F.cross_entropy(model(x), y)

    Instead:
        def loss_fn(model, batch):
            x, y = batch
            return F.cross_entropy(model(x), y)
    """
    if not engine.uses_hooks and (names := facts.bundled_engine.refused_state):
        ops = [write.op for write in facts.leaks.attributes if write.op]
        yield Fault(
            f"the bundled engine refuses the model: it writes data into {listed(names)}",
            facts.places.ops(ops) if ops else facts.places.module(owner_of(names[0])),
            "the first step raises StateLeakError",
            "return what you want to look at, and keep nothing computed from data on the model",
        )
