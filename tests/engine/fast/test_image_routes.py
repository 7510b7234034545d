"""The routes that convolution and pooling take by shape."""

import pytest
import torch
from torch import nn

from dpcheck_engine import clipped_gradients
from dpcheck_engine._fast import parts, schedule
from dpcheck_engine._fast.rules import convolution
from dpcheck_engine._fast.totals import GroupTotals
from tests.support.cuda_kernels import Calls

pytestmark = pytest.mark.slow


def loss_fn(model, x):
    return model(x).sin().mean()


@pytest.mark.parametrize(
    ("make_model", "shape"),
    [
        (lambda: nn.Conv2d(1, 5, (4, 3), (2, 3), (3, 1), (1, 2)), (1, 13, 14)),
        (lambda: nn.Conv3d(3, 2, 2, 2), (3, 7, 7, 7)),
        (lambda: nn.ConvTranspose2d(6, 2, 3, 2, output_padding=1), (6, 5, 5)),
        (lambda: nn.Conv2d(24, 64, (3, 2), 1, (2, 1), (2, 1)), (24, 4, 3)),
        (lambda: nn.Conv1d(48, 64, 9, 2, 8), (48, 6)),
        (lambda: nn.ConvTranspose2d(64, 24, 3, 1, 1), (64, 3, 4)),
        (lambda: nn.ConvTranspose2d(64, 48, 2, 2, output_padding=1), (64, 3, 2)),
        (lambda: nn.ConvTranspose1d(64, 48, 3, 1, output_padding=2, dilation=3), (64, 4)),
        (lambda: nn.Conv3d(24, 48, 2, 2, 1), (24, 2, 3, 2)),
        (lambda: nn.Sequential(nn.Flatten(0, 1), nn.Conv1d(48, 64, 3)), (2, 48, 5)),
        (lambda: nn.Conv2d(16, 32, 4, 2), (16, 13, 13)),
        (lambda: nn.Conv2d(2, 3, 3, 1, 1), (2, 5, 12)),
        (lambda: nn.Conv2d(2, 4, (3, 8), 2, (1, 3)), (2, 9, 14)),
        (lambda: nn.Conv1d(4, 4, 9, 3, 2, groups=2), (4, 30)),
        (lambda: nn.ConvTranspose1d(3, 2, 8, 2, 3), (3, 20)),
        (lambda: nn.Conv2d(12, 3, (2, 3), 1, (0, 1)), (12, 7, 6)),
        (lambda: nn.Conv2d(12, 3, 1, 2), (12, 9, 9)),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 16, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
            (2, 8, 9),
        ),
    ],
)
@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("slow_products", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_route_matches_the_loop(make_model, shape, in_pieces, slow_products, dtype, monkeypatch):
    monkeypatch.setattr(convolution, "mkl_wastes_vectors", lambda: slow_products)
    if in_pieces:
        monkeypatch.setattr(parts, "CHUNK", 1)
        monkeypatch.setattr(schedule, "_MUCH_ON_HOST", 0)
        monkeypatch.setattr(schedule, "_SUM_COPIES", 0)
    torch.manual_seed(0)
    model, x = make_model().to(dtype), torch.randn(9, *shape, dtype=dtype)
    each = [torch.autograd.grad(loss_fn(model, row[None]), list(model.parameters())) for row in x]
    each = torch.stack([torch.cat([part.flatten() for part in gradient]) for gradient in each])
    bound = float(each.norm(dim=1).median())

    result = clipped_gradients(model, x, loss_fn, max_grad_norm=bound)

    assert result.path == "vectorised"
    torch.testing.assert_close(result.norms, each.norm(dim=1))
    got = torch.cat([total.flatten() for total in result.sums.values()])
    torch.testing.assert_close(got, (bound / each.norm(dim=1)).clamp(max=1) @ each)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch has no such setting")
@pytest.mark.parametrize("precision", ["ieee", "bf16"])
def test_the_sum_takes_a_convolution_only_where_that_computes_in_float32(precision, monkeypatch, request):
    own, add_group = Calls(), GroupTotals.add_group

    def counted(*args):
        with own:
            return add_group(*args)

    monkeypatch.setattr(GroupTotals, "add_group", counted)
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.conv, "fp32_precision", "none"))
    torch.backends.mkldnn.conv.fp32_precision = precision
    clipped_gradients(nn.Conv1d(48, 64, 3), torch.randn(4, 48, 5), loss_fn, max_grad_norm=1.0)
    assert bool(own.counts["convolution_backward"]) == (precision == "ieee")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [1e1, 1e3, 1e5, 1e7])
def test_a_small_image_whose_positions_cancel(seed, size):
    torch.manual_seed(seed)
    layer, direction = nn.Conv1d(16, 16, 4, bias=False), torch.randn(16)

    def cancelling(model, x):
        out = model(x)
        return ((out[:, :, 0] - out[:, :, 5]) * direction).sum()

    x = size * torch.randn(1, 16, 1) + torch.randn(1, 16, 12)
    length = clipped_gradients(layer, x, cancelling, max_grad_norm=0.5).sums["weight"].double().norm()
    assert 0.499 <= length <= 0.5
