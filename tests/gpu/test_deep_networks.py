"""A deep network amplifies its kernels' rounding, which is a fault neither of the model nor of the engine."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpcheck
from dpcheck_engine._fast.rules.registry import RULES
from tests.support.oracle import quietly
from tests.support.rounding import rounding_by_batch_size

pytestmark = pytest.mark.slow


@pytest.fixture
def case(device):
    """A sound model and its batch."""
    layers = [nn.Conv2d(3, 32, 3, padding=1)]
    for _ in range(24):
        layers += [nn.GroupNorm(32, 32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 16 * 16, 3), nn.Tanh()).to(device)
    return model, (torch.randn(4, 3, 16, 16).to(device), torch.randint(3, (4,)).to(device))


def as_on_a_gpu(device):
    return rounding_by_batch_size() if device.type == "cpu" else contextlib.nullcontext()


def mean_loss(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])


@pytest.fixture(params=[False, True], ids=["tf32", "bfloat16"])
def loss_fn(request, device):
    return torch.autocast(device.type, torch.bfloat16, enabled=request.param)(mean_loss)


@pytest.mark.parametrize("engine", ["opacus", "dpcheck"])
def test_it_passes_the_check(case, loss_fn, engine, device):
    with as_on_a_gpu(device):
        report = dpcheck.check(*case, loss_fn, engine=engine)
    assert not report.findings, str(report)


def test_its_samples_run_together(case, loss_fn, device):
    with as_on_a_gpu(device):
        result = quietly(*case, loss_fn, 1.0)
    assert result.path == "vectorised", result.reason


def scale_last_gradient(monkeypatch, factors):
    def wrong(group, op, grad, output):
        rows = op(group.rows(grad), group.rows(output))
        return group.fresh(rows * rows.new_tensor(factors))

    monkeypatch.setitem(RULES, torch.ops.aten.tanh_backward.default, wrong)


def test_a_wrong_rule_is_still_found(case, loss_fn, device, monkeypatch):
    scale_last_gradient(monkeypatch, [-1, 1, -1])
    with as_on_a_gpu(device):
        assert "differs from the loop" in quietly(*case, loss_fn, 1.0).reason


def test_exact_kernels_excuse_nothing(case, monkeypatch):
    scale_last_gradient(monkeypatch, [0.85, 1, 1.15])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert "differs from the loop" in quietly(*case, mean_loss, 1.0).reason
