from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpcheck.analysis.places import function_of
from dpcheck.engines import Engine
from dpcheck.reporting.findings import Place
from dpcheck.rules._rule import Fault, rule
from dpcheck.rules._wording import first_of, grouped, listed
from dpcheck.tracing.sources import Frame

if TYPE_CHECKING:
    from dpcheck.analysis.facts import Facts
    from dpcheck.analysis.hooked_calls import HookedCall


@rule("DP104", kind="shared", hooks_only=True)
def shared_parameters(facts: Facts, engine: Engine) -> Iterator[Fault]:
    """A layer is called several times in a pass, or its weight is tied to another's.

    Under hooks Opacus adds the calls' per-sample gradients, which is right, so this is a note. Ghost
    clipping raises an error for a shared `nn.Linear` or `nn.Embedding`.

    The privacy unit is one row of the batch. A record that appears in several rows, as it can in siamese
    pairs, is clipped once for each row, and so is not held to one bound.

    Example:
        # With --engine opacus-ghost
        def loss_fn(model, batch):
            x, y = batch
            return F.cross_entropy(model(x) + model(-x), y)

    Instead:
        def loss_fn(model, batch):
            x, y = batch
            return F.cross_entropy(model(torch.stack([x, -x], dim=1)).sum(1), y)
    """
    reuses = []
    for run in facts.runs:
        by_parameter: dict[int, list[HookedCall]] = {}
        for call in facts.calls:
            if call.run is run and not call.hooked.provisional:
                for key in call.hooked.covers:
                    by_parameter.setdefault(key, []).append(call)
        trainable = ((facts.parameter_names[key], calls) for key, calls in by_parameter.items())
        reuses += [
            (name, calls) for name, calls in trainable if len(calls) > 1 and name in facts.bench.parameters
        ]
    reuses.sort(key=lambda reuse: reuse[1][0].call.first_op)

    for group in grouped(reuses, lambda reuse: _cause(reuse[1])):
        name, calls = group[0]
        paths = [call.hooked.path for _, each in group for call in each]
        if any(call.hooked.module is not calls[0].hooked.module for call in calls):
            message = f"`{name}` is tied between {listed(call.hooked.path for call in calls)}"
            remedy = "untie the weights, or use hooks mode"
        else:
            message = f"{first_of(paths)} is called {len(calls)} times in one pass"
            remedy = "stack the inputs on a second axis and call it once, or use hooks mode"
        breaks = engine.ghost and any(call.hooked.ghost_norms for _, each in group for call in each)
        location = facts.places.call(calls[-1].call).also(
            facts.places.call(calls[0].call).place, label="first use"
        )
        outermost = (_outermost_repeat(calls[0], call) for call in calls[1:2])
        yield Fault(
            message,
            location.also(*outermost, label="repeated from here"),
            "ghost clipping raises an error at the second use"
            if breaks
            else "Opacus adds up the uses, which is right",
            remedy if breaks else "",
            "error" if breaks else "note",
            modules=paths,
            parameters=[name for name, _ in group],
        )


def _divergence(first: HookedCall, second: HookedCall) -> Frame | None:
    """Return the outermost frame in which the two calls' stacks differ."""
    pairs = zip(reversed(first.call.stack.frames), reversed(second.call.stack.frames), strict=False)
    return next((b for a, b in pairs if a != b and b.author != "torch"), None)


def _outermost_repeat(first: HookedCall, second: HookedCall) -> Place | None:
    frame = _divergence(first, second)
    return frame.place() if frame else None


def _cause(calls: list[HookedCall]) -> object:
    tied = any(call.hooked.module is not calls[0].hooked.module for call in calls)
    return (calls[0].hooked if tied else None), _divergence(*calls[:2]) or function_of(calls[0].call.stack)
