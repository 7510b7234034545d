"""The rounding of half precision is no fault, and hides none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpcheck
from tests.support.oracle import Net

pytestmark = pytest.mark.slow


def errors(model, loss_fn, device, shape=(6,)):
    batch = torch.randn(6, *shape, device=device), torch.randint(3, (6,), device=device)
    report = dpcheck.check(model.to(device), batch, torch.autocast(device.type, torch.bfloat16)(loss_fn))
    return {finding.code for finding in report.findings if finding.severity == "error"}


def mean_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def mlp(between=torch.sigmoid):
    return Net(lambda m, x: m.b(between(m.a(x))), a=nn.Linear(6, 7), b=nn.Linear(7, 3))


def test_a_layer_that_is_used_twice_passes(device):
    model = Net(
        lambda m, x: m.b(m.norm(m.a(m.a(x)))), a=nn.Linear(6, 6), norm=nn.LayerNorm(6), b=nn.Linear(6, 3)
    )
    assert errors(model, mean_loss, device) == set()


def test_a_summed_loss_is_not_also_said_to_mix(device):
    def summed(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    assert errors(mlp(), summed, device) == {"DP204"}


def test_a_small_gradient_s_rounding_is_not_taken_for_mixing(device):
    swin = pytest.importorskip("timm.models.swin_transformer").SwinTransformer
    sizes = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
    model = swin(img_size=32, patch_size=2, drop_path_rate=0.0, num_classes=3, **sizes)
    assert "DP202" not in errors(model, mean_loss, device, (3, 32, 32))


@pytest.mark.parametrize(
    "mix",
    [lambda h: h - 0.02 * h.mean(0), lambda h: h / h.abs().max() if h.dtype is not torch.float32 else h],
    ids=["faintly", "in half precision alone"],
)
def test_samples_that_mix_are_found(mix, device):
    assert errors(mlp(mix), mean_loss, device) == {"DP202"}


@pytest.mark.parametrize(
    "fault",
    [lambda h: h / len(h), lambda h: h + torch.arange(len(h))[:, None].to(h)],
    ids=["the batch's size", "the row's place"],
)
@pytest.mark.parametrize("noise", [0, 1])
def test_a_fault_of_half_precision_that_the_graph_does_not_show_is_found(fault, noise, device):
    def between(h):
        return (h if h.dtype is torch.float32 else fault(h)) + noise * torch.randn_like(h)

    assert errors(mlp(between), mean_loss, device) == {"DP202"}


def with_small_branch(branch):
    layers = {"a": nn.Linear(6, 7), "b": nn.Linear(7, 3), "c": nn.Linear(6, 3)}
    return Net(lambda m, x: m.b(m.a(x)) + 0.02 * branch(m.c(x)), **layers)


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "half weights"])
def test_a_softmax_that_underflows_beside_another_sample_is_found(autocast, device):
    def softmax(h):
        shifted = (20 * (h - h.max().detach())).exp()
        return shifted / shifted.sum(-1, keepdim=True).clamp_min(torch.finfo(h.dtype).tiny)

    dtype = torch.float32 if autocast else torch.float16
    batch = torch.randn(6, 6).to(device, dtype), torch.randint(3, (6,)).to(device)
    loss_fn = torch.autocast(device.type, torch.float16, enabled=autocast)(mean_loss)
    report = dpcheck.check(with_small_branch(softmax).to(device, dtype), batch, loss_fn)
    assert [finding.code for finding in report.findings if finding.severity == "error"] == ["DP202"]


def test_a_small_branch_that_mixes_in_half_precision_is_found(device):
    model = with_small_branch(lambda h: h if h.dtype is torch.float32 else h - h.mean(0))
    assert errors(model, mean_loss, device) == {"DP202"}


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * (self.weight * (1.02 if len(x) == 1 else 1)).to(x.dtype)


class OwnNorm(nn.LayerNorm):
    pass


@pytest.mark.parametrize("seed", range(3))
def test_a_replayed_layer_is_not_blamed_for_rounding(seed, device):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), OwnNorm(8), nn.Flatten(), nn.Linear(8 * 300, 3))
    assert errors(model, mean_loss, device, (300, 6)) == set()


class OwnGroupNorm(nn.GroupNorm):
    pass


def test_nor_is_one_whose_weights_are_halves_and_they_stay_so(device):
    """The pooling cancels most of the norm's gradient, and none of its rounding."""

    def run(m, x):
        normal = m.norm(x)
        return m.head((x + F.avg_pool2d(normal, 3, 1, 1, count_include_pad=False) - normal).mean((2, 3)))

    model = Net(run, norm=OwnGroupNorm(1, 8), head=nn.Linear(8, 3)).to(device, torch.bfloat16)
    batch = torch.randn(6, 8, 16, 16, device=device).bfloat16(), torch.randint(3, (6,), device=device)
    report = dpcheck.check(model, batch, mean_loss)
    assert report.ok, str(report)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_a_block_that_widens_its_input_is_replayed_as_opacus_does(device):
    block = pytest.importorskip("torchvision.models.convnext").CNBlock(8, 0.5, 0.0)
    model = nn.Sequential(nn.Conv2d(2, 8, 1), block, nn.Flatten(), nn.Linear(8 * 4 * 4, 3))
    assert "DP405" not in errors(model, mean_loss, device, (2, 4, 4))


def test_a_replayed_layer_that_is_slightly_wrong_is_found(device):
    model = nn.Sequential(nn.Linear(6, 3), Scale())
    assert "DP405" in errors(model, mean_loss, device)


class Timestep(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies, self.out = nn.Parameter(torch.linspace(0.5, 1, 6)), nn.Linear(6, 3)

    def forward(self, t):
        return self.out(torch.sin(t * self.frequencies))


def test_a_block_that_opacus_replays_on_a_rounded_input_is_found(device):
    """bfloat16 cannot tell a timestep of 501 from 500."""
    opacus = pytest.importorskip("opacus")
    model, loss_fn = (
        nn.Sequential(Timestep()).to(device),
        torch.autocast(device.type, torch.bfloat16)(mean_loss),
    )
    batch = torch.randint(500, 1000, (6, 6), device=device).float(), torch.randint(3, (6,), device=device)
    (finding,) = dpcheck.check(model, batch, loss_fn).findings
    assert finding.code == "DP405" and "rounded to bfloat16" in finding.message

    loss_fn(opacus.GradSampleModule(model), batch).backward()
    frequencies = model[0].frequencies
    assert (frequencies.grad_sample.mean(0) - frequencies.grad).norm() > 0.3 * frequencies.grad.norm()
