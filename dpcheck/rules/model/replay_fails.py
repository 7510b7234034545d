from dpcheck.diagnostics.stacks import place_of_definition
from dpcheck.diagnostics.wording import first_of, grouped, percent
from dpcheck.rules.model import Engine, Facts, Fault, Faults, Location, Measured, rule, written_at

# These are torch's own, so their parameters cannot be moved.
_STOCK = {
    "GRUCell": "use opacus.layers.dp_rnn.DPGRUCell",
    "RNNCell": "use opacus.layers.dp_rnn.DPRNNCell",
    "Bilinear": "use nn.Linear on the flattened outer product of the two inputs",
}


@rule("DP405", kind="unsupported", hooks_only=True)
def replay_fails(facts: Facts, engine: Engine) -> Faults:
    """Opacus cannot replay a module that it has no rule for, or its registered sampler is wrong.

    A module of an unknown type that owns a parameter is run again, children included, under
    `torch.func.vmap`, with its first input alone. Further inputs and keyword arguments are dropped.
    Dropout, `.item()`, branches on data, activation checkpointing and old-style `autograd.Function`s
    raise errors there. dpcheck makes the same replay, or calls the sampler that was registered for the
    type, and compares the result with the true gradient.

    Example:
        class Gain(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = nn.Parameter(torch.ones(6))

            def forward(self, x):
                return F.dropout(x * self.gain, 0.1)

        def make_model():
            return nn.Sequential(Gain(), nn.Linear(6, 3))

    Instead:
        class Gain(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = nn.Parameter(torch.ones(6))

            def forward(self, x):
                return x * self.gain

        def make_model():
            return nn.Sequential(Gain(), nn.Dropout(0.1), nn.Linear(6, 3))
    """
    faulty = [each for each in facts.layer_measurements if not each.quirk and (each.failure or each.error)]
    faulty = [each for each in faulty if each.failure or not _mixes(facts, each)]
    for group in grouped(faulty, lambda each: (each.hooked.type_name, each.failure is None)):
        first, paths = group[0], [each.hooked.path for each in group]
        hooked, failure = first.hooked, first.failure
        location = facts.places.call(first.call)
        if failure and (frame := failure.stack.innermost("user")):
            location = (
                Location(frame.place()).also(location.place, label="called here").also(*location.related)
            )
        elif failure:
            location = location.also(written_at(failure.stack), label="fails here")
        if hooked.sampler:
            message = f"the sampler registered for {hooked.type_name} {'fails' if failure else 'is wrong'}"
            location = Location(place_of_definition(hooked.sampler)).also(location.place, label="the layer")
            remedy = "make it return each sample's gradient, for every trainable parameter of the layer"
        else:
            reason, remedy = _diagnose(first)
            message = f"Opacus has no rule for {first_of(paths)}, of type {hooked.type_name}, and {reason}"
        if failure:
            effect = f"Opacus crashes in the backward pass ({failure.text.split('. ')[0]})"
        else:
            size = percent(max(each.error or 0 for each in group))
            effect = f"its per-sample gradients are wrong without warning (off by {size}, measured)"
        yield Fault(message, location, effect, remedy, modules=paths)


def _mixes(facts: Facts, measured: Measured) -> bool:
    """A replay of single rows differs from a call that mixes them, which is reported as mixing."""
    inside = measured.hooked.path + "." if measured.hooked.path else ""
    return facts.causes.confirmed and any(
        op.call and (op.call.path + ".").startswith(inside) for op in facts.causes.mixers
    )


def _diagnose(measured: Measured) -> tuple[str, str]:
    evidence, text = measured.call.evidence, measured.failure.text if measured.failure else ""
    isolate = (
        "move its own parameters into a small child module with one input, so that only that is replayed"
    )
    if "randomness" in text:
        return "cannot replay the dropout or other randomness inside it", isolate
    if "autograd.Function" in text:
        return (
            "cannot replay the autograd.Function inside it",
            "give the Function setup_context and generate_vmap_rule",
        )
    if "data-dependent" in text or ".item()" in text:
        return "cannot replay its branch on data", isolate
    if remedy := _STOCK.get(measured.hooked.type_name):
        return "replays it with its first input alone", remedy
    if evidence and (len(evidence.args) > 1 or evidence.kwargs):
        return "replays it with its first input alone", f"{isolate}, or register a sampler for it"
    if not measured.failure and (narrow := measured.rounds_input_to):
        return f"replays it with its input rounded to {narrow}, which is its output's type", isolate
    return "cannot replay it one row at a time", isolate
