"""Autocast's rounding is no fault, and hides none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpcheck
from tests.support.oracle import Net

pytestmark = pytest.mark.slow


def errors(model, loss_fn, device, shape=(6,), dtype=torch.bfloat16):
    batch = torch.randn(6, *shape, device=device), torch.randint(3, (6,), device=device)
    report = dpcheck.check(model.to(device), batch, torch.autocast(device.type, dtype)(loss_fn))
    return {finding.code for finding in report.findings if finding.severity == "error"}


def mean_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def mlp(between=torch.sigmoid):
    return Net(lambda m, x: m.b(between(m.a(x))), a=nn.Linear(6, 7), b=nn.Linear(7, 3))


def test_a_layer_that_is_used_twice_passes(device):
    model = Net(
        lambda m, x: m.b(m.norm(m.a(m.a(x)))), a=nn.Linear(6, 6), norm=nn.LayerNorm(6), b=nn.Linear(6, 3)
    )
    report = dpcheck.check(
        model.to(device),
        (torch.randn(4, 6, device=device), torch.randint(3, (4,), device=device)),
        torch.autocast(device.type, torch.bfloat16)(mean_loss),
    )
    assert report.ok, str(report)


def test_a_summed_loss_is_not_also_said_to_mix(device):
    def summed(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    assert errors(mlp(), summed, device) == {"DP204"}


def test_a_gradient_that_is_truly_zero_is_not_taken_for_mixing(device):
    """Its value is all rounding, which differs between a batch and its samples."""
    model = Net(
        lambda m, x: m.b(F.instance_norm(m.a(x).mT.float()).relu().mean(2)),
        a=nn.Linear(6, 64),
        b=nn.Linear(64, 3),
    )
    assert errors(model, mean_loss, device, (3, 6)) == set()


@pytest.mark.parametrize(
    "mix",
    [lambda h: h - 0.02 * h.mean(0), lambda h: h / h.abs().max() if h.dtype is not torch.float32 else h],
    ids=["faintly", "in half precision alone"],
)
def test_samples_that_mix_are_found(mix, device):
    assert errors(mlp(mix), mean_loss, device) == {"DP202"}


class Scale(nn.Module):
    def __init__(self, by_rows):
        super().__init__()
        self.weight, self.by_rows = nn.Parameter(torch.ones(())), by_rows

    def forward(self, x):
        return x * (self.weight * (1.02 if self.by_rows and len(x) == 1 else 1)).to(x.dtype)


class OwnNorm(nn.GroupNorm):
    pass


def test_a_replayed_layer_is_not_blamed_for_rounding(device):
    model = nn.Sequential(nn.Conv2d(2, 8, 3), OwnNorm(1, 8), nn.Flatten(), nn.Linear(8 * 30 * 30, 3))
    assert errors(model, mean_loss, device, (2, 32, 32)) == set()


def test_a_replayed_layer_that_is_slightly_wrong_is_found(device):
    model = nn.Sequential(nn.Linear(6, 3), Scale(by_rows=True))
    assert "DP405" in errors(model, mean_loss, device)
