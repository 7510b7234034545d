"""Applies the checker's rules for optimizers, and adds the lines at which the loop made them fail."""

from __future__ import annotations

import dataclasses
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from dpcheck.analysis.optimizers import OptimizerFacts, read_optimizer
from dpcheck.engines import ENGINES
from dpcheck.rules import catalogue
from dpcheck.watching.models import held_by, innermost
from dpcheck.watching.sites import Site, here, locate

if TYPE_CHECKING:
    from dpcheck.analysis.facts import Facts
    from dpcheck.watching.loop import Loop

_PARAMETERS, _STATE, _TYPE = "DP501", "DP502", "DP503"


def outline_of(loop: Loop, optimizer: Any, root: nn.Module | None = None) -> int:
    """Return a number that changes whenever the checks might find something new."""
    parameters = [*held_by(optimizer), None, *(root.parameters() if root is not None else ())]
    described = [
        p if p is None else (id(p), p.requires_grad, p.dtype, p.device, p.size()) for p in parameters
    ]
    return hash((*described, loop.history.time("loaded", optimizer), id(optimizer.state)))


def check_private_optimizer(loop: Loop, optimizer: Any, root: nn.Module) -> None:
    optimizer = innermost(optimizer)
    facts, named = read_optimizer(optimizer, root), dict(root.named_parameters())
    # Several private optimizers may share one model out among them.
    others = (set(map(id, held_by(other))) for other, _ in loop.models.setups.items())
    elsewhere = {key for held in others if not held & facts.held for key in held}
    own = set(map(id, named.values()))
    if not any(p.requires_grad and id(p) not in own for p in held_by(optimizer)):
        facts = dataclasses.replace(facts, strangers=[], replaced=[])
    missing = [name for name in facts.missing if id(named[name]) not in elsewhere]
    _apply(loop, optimizer, dataclasses.replace(facts, missing=missing), named, (_PARAMETERS, _STATE, _TYPE))


def check_plain_optimizer(loop: Loop, optimizer: Any) -> None:
    """With no engine, an optimizer may hold any part of any models, but not what a model has let go."""
    root = loop.last_model() if loop.last_model else None
    outline = outline_of(loop, optimizer)
    idle = [p for p in held_by(optimizer) if p.requires_grad and p.grad is None]
    if loop.updates.checked.get(optimizer) == hash((outline, len(idle))):
        return
    loop.updates.checked[optimizer] = hash((outline, len(idle)))
    root = root if root is not None else nn.Module()
    facts, named = read_optimizer(optimizer, root), dict(root.named_parameters())
    own, built = set(map(id, named.values())), loop.history.time("built", optimizer)
    stale = [tuple(p.shape) for p in idle if id(p) not in own]
    claimed = {id(p) for other, _ in loop.optimizers.items() for p in held_by(other)}
    replaced = [
        name
        for name in facts.missing
        if stale and named[name].grad is not None and id(named[name]) not in claimed
        if loop.history.time("built", named[name]) > built > 0
    ]
    facts = dataclasses.replace(facts, missing=replaced, replaced=replaced, strangers=stale[: len(replaced)])
    _apply(loop, optimizer, facts, named, (_PARAMETERS, _STATE))


def _apply(
    loop: Loop, optimizer: Any, facts: OptimizerFacts, named: dict[str, Any], codes: tuple[str, ...]
) -> None:
    # These rules read nothing but the optimizer, so they need no run of the model.
    partial = cast("Facts", SimpleNamespace(optimizer=facts, subject=SimpleNamespace(optimizer_place=None)))
    history, held = loop.history, held_by(optimizer)
    since = history.time("built", optimizer)
    for code in codes:
        for finding in catalogue()[code].apply(partial, ENGINES["opacus"]):
            if finding.severity == "note":
                continue
            concerned = [named[name] for name in finding.parameters if name in named]
            causes: list[tuple[Site, str]] = []
            if code == _STATE:
                causes = [
                    (history.site("loaded", optimizer), "the state is loaded here"),
                    (history.site("converted", *held, after=since), "the model is converted here"),
                    (history.site("overwritten", *concerned, after=since), "the weights are replaced here"),
                ]
            elif code == _PARAMETERS:
                causes = [
                    (history.site("built", *concerned, after=since), "the parameter is made here"),
                    (history.site("toggled", *concerned, after=since), "it is unfrozen here"),
                    (
                        history.site("added", *held) if not concerned or facts.repeated else None,
                        "a group is added here",
                    ),
                ]
            at = locate(
                *causes,
                (history.site("built", optimizer), "the optimizer is built here"),
                (here(), "it takes effect here"),
            )
            loop.session.add(dataclasses.replace(finding, place=at.place, related=at.related))
