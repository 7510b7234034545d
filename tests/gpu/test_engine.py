"""The engine against the one-sample loop, on real kernels."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dpcheck_engine import clipped_gradients
from tests.gpu.models import MODELS, WITH_DROPOUT, loss_in, make_batch
from tests.support.cuda_kernels import Calls, calls_of
from tests.support.oracle import assert_matches_loop, flat, rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")]

# Kernels round differently with the batch's size. These formats keep 24, 11 and 8 bits.
TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "bfloat16": 5e-2}
HEAVY = ("attention", "norm", "cell", "rnn", "convolution", "mm", "dropout", "bernoulli")


def assert_nothing_heavy_runs_once_a_sample(model, batch, loss_fn):
    few, many = (calls_of(model, each, loss_fn) for each in (rows(batch, slice(3)), batch))
    assert [op for op in many - few if any(word in op for word in HEAVY)] == []


@pytest.mark.parametrize("name", MODELS)
def test_sums_are_the_loops(name, device, precision):
    model, batch, loss_fn = MODELS[name]().to(device), make_batch(device), loss_in(precision)
    assert_matches_loop(model, batch, loss_fn, tolerance=TOLERANCES[precision])
    assert_nothing_heavy_runs_once_a_sample(model, batch, loss_fn)


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_both_paths_draw_the_same_dropout_and_each_sample_its_own(name, device, precision):
    model, loss_fn = WITH_DROPOUT[name]().to(device), loss_in(precision)
    batch = rows(make_batch(device), [0] * 6)

    def run(path):
        torch.manual_seed(1)
        return clipped_gradients(model, batch, loss_fn, max_grad_norm=0.1, path=path)

    together, alone = run("vectorised"), run("loop")
    assert_nothing_heavy_runs_once_a_sample(model, batch, loss_fn)
    assert together.path == "vectorised", together.reason
    assert len(set(together.norms.tolist())) == 6
    assert (flat(together.sums) - flat(alone.sums)).norm() <= TOLERANCES[precision] * flat(alone.sums).norm()


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
@pytest.mark.parametrize("name", ["causal attention", "attention with padding"])
def test_each_attention_backend(backend, name, device):
    model, batch, loss_fn = MODELS[name]().to(device), make_batch(device), loss_in("bfloat16")
    with sdpa_kernel(getattr(SDPBackend, backend)):
        try:
            loss_fn(model, rows(batch, slice(1)))
        except RuntimeError as error:
            pytest.skip(f"plain PyTorch has no such kernel here: {str(error)[:60]}")
        assert_matches_loop(model, batch, loss_fn, tolerance=TOLERANCES["bfloat16"])
        assert_nothing_heavy_runs_once_a_sample(model, batch, loss_fn)


@pytest.mark.parametrize("affine", [True, False])
def test_a_group_norm_with_more_groups_in_all_than_a_cuda_grid_holds(affine, device):
    class Widest(Calls):
        groups = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.native_group_norm_backward.default:
                self.groups = max(self.groups, args[8])
            return func(*args, **(kwargs or {}))

    model = nn.Sequential(nn.Linear(3, 3), nn.GroupNorm(5000, 10_000, affine=affine)).to(
        device, torch.float64
    )
    batch = torch.randn(5, 3, 10_000, 3).to(device, torch.float64)
    with Widest() as calls:
        assert_matches_loop(model, batch, lambda m, x: m(x[0]).sin().mean())
    assert calls.groups == 65_000


def test_a_clipped_sample_is_just_within_the_bound(device, precision):
    """The norm comes from Gram matrices, which TF32 would get wrong in the fourth digit."""
    model = nn.Linear(256, 256, bias=False, device=device)

    def loss_fn(model, x):
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            return model(x).float().square().sum()

    for x in torch.randn(8, 1, 16, 256, device=device):
        result = clipped_gradients(model, x, loss_fn, max_grad_norm=1.0)
        assert result.sums["weight"].dtype is torch.float32
        assert 0.9999 <= flat(result.sums).norm() <= 1
