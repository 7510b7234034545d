from dpcheck.diagnostics.wording import first_of, grouped
from dpcheck.opacus import versions
from dpcheck.rules.model import Engine, Facts, Fault, Faults, Op, rule, site_of


@rule("DP403", kind="unsupported", hooks_only=True)
def in_place_on_hooked_tensor(facts: Facts, engine: Engine) -> Faults:
    """An in-place op changes the output, or the input, of a trainable layer.

    Opacus's backward hooks turn those tensors into views that autograd does not let anything write to, so
    the forward pass raises an error. `ReLU(inplace=True)` and a residual `+=` are the usual causes.
    Before Opacus 1.5.4 only a write to an output that is a view does harm, as after `nn.Linear` on 3 axes.

    Example:
        def make_model():
            return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))

    Instead:
        def make_model():
            return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    """
    is_full = versions.has(versions.FULL_HOOKS)
    writes = [
        (call, side, op)
        for call in facts.calls
        if not call.hooked.provisional
        for side, op in (
            ("output", call.evidence.overwrites_output),
            ("input", call.evidence.overwrites_input),
        )
        if op is not None and (is_full or (side == "output" and call.returns_view))
    ]
    for group in grouped(writes, lambda write: (write[1], write[2].name, _site(write[2]))):
        call, side, op = group[0]
        paths = [each.hooked.path for each, _, _ in group]
        location = facts.places.ops([each for _, _, each in group])
        yield Fault(
            f"`{op.name}_` overwrites the {side} of {first_of(paths)}",
            location.also(facts.places.call(call.call).place, label="the layer"),
            "with Opacus's hooks on the layer, the forward pass raises an error"
            if is_full
            else f"that output is a view, so its gradient misses the hook of Opacus {versions.installed()}",
            _remedy(op, side),
            modules=paths,
        )


def _remedy(op: Op, side: str) -> str:
    if op.call is not None and getattr(op.call.module, "inplace", False):
        return "set inplace=False"
    writer = op.stack.innermost("user", "library")
    if side == "output" and writer is not None and writer.author == "library":
        return (
            "the write is in a library, so give it a copy: replace each such layer with "
            "`nn.Sequential(layer, Copy())`, where the forward of `Copy` returns `x.clone()`"
        )
    return "use the out-of-place form, such as `x = x + y` for `x += y`"


def _site(op: Op) -> object:
    # All activations built with inplace=True are one cause, wherever they are called.
    return None if op.call and getattr(op.call.module, "inplace", False) else site_of(op.stack)
