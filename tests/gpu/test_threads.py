"""Autograd gives a GPU's backward pass a thread of its own, unless it is told not to."""

import queue
import threading

import pytest
import torch
from torch import nn

import dpcheck
from dpcheck_engine import clipped_gradients

pytestmark = pytest.mark.slow


def where():
    return threading.get_ident(), torch._C._is_multithreading_enabled()


def watched(model, x, loss_fn):
    with pytest.raises(dpcheck.CannotCheckError), dpcheck.watch():
        loss_fn(model, x).backward()


@pytest.mark.parametrize(
    "run",
    [
        lambda *args: clipped_gradients(*args, max_grad_norm=1.0),
        lambda *args: clipped_gradients(*args, max_grad_norm=1.0, path="loop"),
        dpcheck.check,
        watched,
    ],
    ids=["vectorised", "loop", "check", "watch"],
)
def test_backward_passes_stay_in_the_caller_s_thread(run, device):
    seen = queue.Queue()  # What a pass adds to a list is undone.

    def loss_fn(model, x):
        out = model(x)
        if out.requires_grad:
            out.register_hook(lambda grad: seen.put(where()))
        return out.square().mean()

    run(nn.Linear(3, 2, device=device), torch.randn(5, 3, device=device), loss_fn)

    assert set(seen.queue) == {(threading.get_ident(), False)}
    assert where()[1]


def test_a_gradient_penalty_is_reported_at_its_line(device):
    def loss_fn(model, x):
        out = model(x.requires_grad_()).square().mean()
        return out + torch.autograd.grad(out, x, create_graph=True)[0].square().mean()

    report = dpcheck.check(nn.Linear(3, 2, device=device), torch.randn(5, 3, device=device), loss_fn)

    (finding,) = (each for each in report.findings if each.code == "DP406")
    assert (finding.place.file, finding.place.line) == (__file__, loss_fn.__code__.co_firstlineno + 2)
