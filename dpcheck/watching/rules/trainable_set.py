from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.rules._rule import Fault, loop_rule
from dpcheck.rules._wording import subject_of
from dpcheck.watching.events import Step
from dpcheck.watching.rules._shared import TAKES_EFFECT
from dpcheck.watching.sites import locate

if TYPE_CHECKING:
    from dpcheck.watching.loop import Loop


@loop_rule("DP731", kind="trainable-set", on=(Step,))
def trainable_set_changed(loop: Loop, step: Step) -> Iterator[Fault]:
    """The trainable parameters are no longer those that Opacus hooked.

    A layer that is unfrozen or put in later has no hook: under hooks Opacus crashes, and under ghost clipping
    its gradient is left out of the norms. A layer that is frozen later keeps its last norms under ghost
    clipping. Under hooks, freezing works only for layers whose inputs need no gradient.

    Example:
        model[0].requires_grad_(False)
        private = make_private()
        model[0].requires_grad_(True)
        train(*private)

    Instead:
        model[0].requires_grad_(False)
        private = make_private()
        train(*private)
        private[0].to_standard_module().requires_grad_(True)
        train(*make_private())
    """
    if step.wrapped is None or step.wrapped.unmodelled:
        return
    history, since = loop.history, step.wrapped.time
    remedy = "call to_standard_module(), change the model, and make it private again on the same engine"
    later = ((step.wrapped.site, "Opacus hooks the model here"), (step.site, TAKES_EFFECT))
    held = set(map(id, step.optimizer.params))
    # What no private optimizer holds gets no private step. The rules for optimizers say if it should.
    if unhooked := {name: p for name, p in step.unhooked.items() if id(p) in held}:
        made, toggled = (history.site(deed, *unhooked.values(), after=since) for deed in ("built", "toggled"))
        what = subject_of(
            unhooked, *(("was put in", "were put in") if made else ("was unfrozen", "were unfrozen"))
        )
        effect = (
            "its gradient is left out of the norms, so the bound does not hold"
            if step.ghost
            else "it gets no per-sample gradient, so Opacus crashes"
        )
        at = locate(
            (made, ""),
            (toggled, "unfrozen here"),
            (history.site("added", *unhooked.values()), "given to the optimizer here"),
            *later,
        )
        yield Fault(f"{what} after Opacus hooked the model", at, effect, remedy, parameters=list(unhooked))
    # A copy of a hooked model has the hooks, but its parameters lack what Opacus keeps on them.
    error = step.error
    lacking = error.obj if isinstance(error, AttributeError) and error.name == "_forward_counter" else None
    is_foreign = lacking is not None and not step.unhooked and loop.models.wrapper_of(lacking) is None
    if is_foreign and (copied := history.site("built", lacking, after=since)):
        yield Fault(
            "the model was copied after Opacus hooked it",
            locate((copied, ""), *later),
            "the copy's hooks find nothing of Opacus's on its parameters, and crash",
            "copy the model before make_private, and make each copy private",
        )
    if step.frozen and (
        step.ghost or (step.failed_in("rearrange_grad_samples") and step.root and step.root.training)
    ):
        effect = (
            "ghost clipping goes on using its last norms, or crashes"
            if step.ghost
            else "its hook finds no saved input, and crashes"
        )
        at = locate((history.site("toggled", *step.frozen.values(), after=since), ""), *later)
        message = f"{subject_of(step.frozen, 'was', 'were')} frozen after Opacus hooked the model"
        yield Fault(message, at, effect, remedy, parameters=list(step.frozen))
