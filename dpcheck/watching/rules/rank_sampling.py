from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.watching.events import Drawn
from dpcheck.watching.rules._shared import seedings
from dpcheck.watching.sites import here, locate

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


@loop_rule("DP771", kind="ranks", on=(Drawn,))
def ranks_sample_alike(loop: Loop, drawn: Drawn) -> Iterator[Fault]:
    """Two ranks draw their samples from a generator in the same state.

    Each rank then picks the same positions of its share, so records are sampled in pairs and not
    independently. One seed for all ranks does that at the first step, even if the streams part later.

    Example:
        def run(rank):
            torch.manual_seed(0)
            train(*make_private(module=DPDDP(model)))

        on_two_ranks(run)

    Instead:
        def run(rank):
            torch.manual_seed(rank)
            train(*make_private(module=DPDDP(model)))

        on_two_ranks(run)
    """
    exchange = loop.exchange
    if (
        drawn.state is None
        or exchange.world_size() == 1
        or not (drawn.starts_epoch or exchange.is_due(drawn.number))
    ):
        return
    if exchange.first_among_ranks(f"sampler/{drawn.state}", exchange.rank()) != str(exchange.rank()):
        yield Fault(
            "two ranks' samplers are in the same state",
            locate(
                *seedings(loop, drawn.generator, drawn.loader_built, drawn.sampler_built),
                (drawn.loader_built, "the loader is built here"),
                (here(), "the sample is drawn here"),
            ),
            "they pick the same positions, so records are not drawn independently, as the accountant assumes",
            "give each rank a seed of its own, such as seed + rank",
        )
