from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.watching.events import End
from dpcheck.watching.sites import locate

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


@loop_rule("DP781", kind="no-engine", on=(End,))
def no_engine(loop: Loop, end: End) -> Iterator[Fault]:
    """The script trains with no DP engine.

    This is a note. Only the checks of optimizers were made, and a pass says nothing about privacy.

    Example:
        train(model, optimizer, loader)

    Instead:
        train(*make_private())
    """
    journal = loop.session.journal
    if journal.plain_steps and not journal.engine:
        effect = "nothing is clipped or noised, and only the optimizers were checked"
        yield Fault(
            "the script uses no DP engine", locate((loop.first_plain_step, "")), effect, severity="note"
        )
