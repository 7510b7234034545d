from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.analysis.places import at_stack
from dpcheck.engines import Engine
from dpcheck.rules._rule import Fault, rule

if TYPE_CHECKING:
    from dpcheck.analysis.facts import Facts


@rule("DP602", kind="unsupported", last_resort=True)
def bundled_engine_fails(facts: Facts, engine: Engine) -> Iterator[Fault]:
    """The bundled engine cannot run the loss on this batch.

    It gives each sample its own part of every field, so each field needs one entry for each sample along
    its first axis. A constant belongs in the model, or in the loss function's closure.

    Example:
        # With --engine dpcheck
        def make_batch(n):
            return torch.randn(n, 6), torch.randint(3, (n,)), torch.tensor(2.0)

        def loss_fn(model, batch):
            x, y, temperature = batch
            return F.cross_entropy(model(x) / temperature, y)

    Instead:
        def make_batch(n):
            return torch.randn(n, 6), torch.randint(3, (n,))

        def loss_fn(model, batch):
            x, y = batch
            return F.cross_entropy(model(x) / 2.0, y)
    """
    if not engine.uses_hooks and (failure := facts.bundled_engine.failure):
        message = f"the bundled engine cannot run this: {failure.text}"
        yield Fault(message, at_stack(failure.stack), "training would stop the same way")
