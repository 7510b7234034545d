"""A check keeps only what its measurements read, and makes no large temporary copy."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

from dpcheck.checker.checking import check_subject
from dpcheck.checker.running.runner import Runner
from dpcheck.checker.subject import Options, Subject
from dpcheck.tracing.batches import read_batch
from tests.support.cuda_kernels import Calls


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


@pytest.mark.parametrize(
    ("make_model", "shape", "calls"),
    [
        (lambda: nn.Conv1d(2, 3, 3), (2, 6), 5),
        (lambda: nn.Conv2d(2, 4, 3, padding="same", groups=2), (2, 6, 6), 5),
        (lambda: nn.Conv3d(2, 3, 2), (2, 3, 3, 3), 5),
        (lambda: nn.Conv1d(5, 3, 3), (6,), 1),
    ],
    ids=["1d", "2d", "3d", "the batch as one image's channels"],
)
def test_a_pass_in_float64_unfolds_one_image_at_a_time(make_model, shape, calls):
    def loss_fn(model, x):
        return model(x).sin().mean()

    model, x = make_model(), torch.randn(5, *shape)
    exact = copy.deepcopy(model).double()
    loss_fn(exact, x.double()).backward()
    runner = Runner(model, model, loss_fn)
    with runner.borrowed(), runner.in_float64(), Calls() as seen:
        found = runner.gradient(read_batch(x, batch_first=True))
    assert seen.counts["convolution"] == calls
    torch.testing.assert_close(found.by_name, {name: p.grad for name, p in exact.named_parameters()})


def test_expanded_weights_still_get_their_whole_batch_in_float64():
    model, x = nn.Conv1d(2, 3, 3), torch.randn(5, 2, 6)
    runner = Runner(model, model, lambda m, x: call_for_per_sample_grads(m)(x).sum())
    with runner.borrowed(), runner.in_float64():
        runner.reset()
        with runner.pinned(read_batch(x, batch_first=True)) as part:
            runner.loss(part).backward()
        assert len(model.weight.grad_sample) == 5
