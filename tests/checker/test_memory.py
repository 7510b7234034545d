"""A check keeps of each layer's call only what its measurements read."""

import torch
from torch import nn

from dpcheck.checker.checking import check_subject
from dpcheck.checker.subject import Options, Subject


def test_a_call_keeps_one_input_and_one_gradient():
    model, held = nn.Sequential(nn.Linear(6, 50), nn.Tanh(), nn.Linear(50, 30)), {}

    def measure(facts, findings):
        for call in facts.calls:
            evidence = call.evidence
            tensors = *evidence.args, *evidence.original_args, evidence.output, evidence.output_gradient
            sizes = {t.data_ptr(): t.untyped_storage().nbytes() // t.itemsize for t in tensors}
            held[call.call.path] = sum(sizes.values()) // call.run.batch.size

    subject = Subject(model=model, loss_fn=lambda m, x: m(x).square().mean(), batch=torch.randn(5, 6))
    assert check_subject(subject, Options(engine="dpcheck"), inspect=measure).ok
    assert held == {"0": 6 + 50, "2": 50 + 30}
