"""A linear layer as one node of the graph, against the loop and against the ops that it stands for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dpcheck_engine import clipped_gradients
from dpcheck_engine._base import fast_internals
from dpcheck_engine._fast import batching, functions, linear_layer
from tests.support.oracle import assert_matches_loop, flat, quietly, squash

pytestmark = pytest.mark.usefixtures("float64")


def layers(width=12):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width, bias=False))


def of_the_input(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(squash(model(x)), x, create_graph=True)[0]


def of_the_weights(model, x):
    return torch.autograd.grad(squash(model(x)), list(model[0].parameters()), create_graph=True)


def adversarial(model, x):
    moved = x.clone().requires_grad_()
    return model(x + 0.1 * torch.autograd.grad(squash(model(moved)), moved)[0])


def with_a_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))


def with_a_hook(model, x):
    out = model[0](x)
    out.register_hook(lambda grad: grad.transpose(0, -1).contiguous().transpose(0, -1) * 2)
    return out


def with_a_weight_that_is_filled(model, x):
    weight = torch.zeros(12, 12)
    weight += x.mean()
    return F.linear(model(x), weight)


def with_a_weight_that_is_filled_later(model, x):
    weight = torch.eye(12)
    out = F.linear(model(x), weight)
    weight.data.add_(x.mean())
    return out


def with_swapped_weights(model, x):
    hidden, weight = model[0](x), model[2].weight
    full, weight.data = weight.data, (64 * weight.data).round() / 64
    out = model[2](hidden)
    weight.data = full
    return out


def hooked_and_then_written(layer, x):
    out = layer(x)
    out.register_hook(lambda grad: 1.03 * grad)
    return out.relu_()


def with_a_hook_on_its_node(layer, x):
    """As `register_backward_hook` puts one."""
    out = layer(x)
    out.grad_fn.register_hook(lambda own, _: tuple((1.01 + i / 100) * each for i, each in enumerate(own)))
    return out


class Residual(torch.autograd.Function):
    """Asks for an input's gradient in the engine's own backward pass, as an equilibrium layer does."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.save_for_backward(x)
        ctx.layer = layer
        return x + layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_().clone()
            out = ctx.layer(x)
        grad = grad.clone()
        return grad.add_(torch.autograd.grad(out, x, grad)[0]), None


def counted(model, x):
    with FlopCounterMode(display=False):
        return model(x)


class Blocked(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


USES = {
    "plain": lambda m, x: m(x),
    "twice": lambda m, x: m(m(x)),
    "written in place": lambda m, x: m[2](m[0](x).relu_().clone().mul_(2)),
    "summed, so that the gradient is expanded": lambda m, x: m(x).sum(),
    "a computed weight and bias": lambda m, x: F.linear(m(x), m[0].weight.tanh(), m[0].bias.cos()),
    "a transposed weight": lambda m, x: F.linear(m(x), m[0].weight.T),
    "a part of a weight": lambda m, x: F.linear(m(x), m[0].weight[::2], m[0].bias[::2]),
    "a vector for a weight": lambda m, x: F.linear(m(x), m[0].bias),
    "a bias of one value": lambda m, x: F.linear(m(x), m[0].weight, m[0].bias[:1]),
    "a bias from the sample": lambda m, x: F.linear(m(x), m[0].weight, x.flatten()[:12]),
    "by keyword": lambda m, x: F.linear(m(x), weight=m[0].weight, bias=m[0].bias),
    "a strided input": lambda m, x: m(x.repeat_interleave(2, -1)[..., ::2]),
    "an input at an offset": lambda m, x: m(torch.cat([x, x.sin()])[1:]),
    "an expanded input": lambda m, x: m(x.expand(3, *x.shape)),
    "no gradient comes back": lambda m, x: Blocked.apply(m[0](x)) + m[2](x),
    "partly without gradients": lambda m, x: m[2](torch.no_grad()(m[0])(x)),
    "a checkpoint": lambda m, x: checkpoint(m, m(x), use_reentrant=False),
    "a reentrant checkpoint": lambda m, x: checkpoint(m, m(x), use_reentrant=True),
    "a gradient of the input": of_the_input,
    "a gradient of the weights": of_the_weights,
    "an adversarial input": adversarial,
    "a tangent": with_a_tangent,
    "a hook": with_a_hook,
    "a weight that is filled": with_a_weight_that_is_filled,
    "a weight that is filled later": with_a_weight_that_is_filled_later,
    "weights that are swapped": with_swapped_weights,
    "a hook and then a write": lambda m, x: hooked_and_then_written(m[0], x),
    "the same with no bias": lambda m, x: hooked_and_then_written(m[2], x),
    "a hook on the node": lambda m, x: with_a_hook_on_its_node(m[0], m(x)),
    "a hook on the node with no bias": lambda m, x: with_a_hook_on_its_node(m[2], m(x)),
    "a gradient within the backward pass": lambda m, x: Residual.apply(m[0](x), m[2]),
    "another mode": counted,
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(12,), (2, 12), (2, 5, 12)])
@pytest.mark.parametrize("name", USES)
def test_it_matches_the_loop_on_the_path_that_the_ops_take(name, shape, monkeypatch):
    model, x = layers(), torch.randn(5, *shape)

    def loss_fn(model, x):
        return squash(USES[name](model, x))

    with monkeypatch.context() as patch:
        patch.setattr(functions, "linear", lambda _, *args, **kwargs: F.linear(*args, **kwargs))
        by_ops = quietly(model, x, loss_fn, 1.0)

    assert_matches_loop(model, x, loss_fn, path=by_ops.path)
    torch.testing.assert_close(flat(quietly(model, x, loss_fn, 1.0).sums), flat(by_ops.sums))


@pytest.mark.parametrize("frozen", ["0.weight", "0.bias", "2.weight"])
def test_a_frozen_parameter(frozen):
    model = layers()
    model.get_parameter(frozen).requires_grad_(False)
    assert_matches_loop(model, (torch.randn(5, 12),))


def test_no_product_of_it_goes_through_the_mode(monkeypatch):
    if not fast_internals.saves_plainly():
        pytest.skip("this torch does not tell whether there are hooks on saved tensors")
    seen, run = [], batching.run_op
    monkeypatch.setattr(batching, "run_op", lambda group, op, *rest: seen.append(op) or run(group, op, *rest))
    clipped_gradients(layers(), torch.randn(5, 3, 12), lambda m, x: m(x).sin().sum(), max_grad_norm=1.0)
    names = {op.overloadpacket.__name__ for op in seen}
    assert "tanh" in names
    assert not names & {"mm", "addmm"}


def test_a_gradient_of_the_input_makes_none_of_the_weights(monkeypatch):
    inputs, by_ops = [], linear_layer._by_ops
    monkeypatch.setattr(linear_layer, "_by_ops", lambda *args: inputs.append(args[2]) or by_ops(*args))
    clipped_gradients(layers(), torch.randn(5, 12), lambda m, x: squash(adversarial(m, x)), max_grad_norm=1.0)
    assert bool(inputs) == fast_internals.saves_plainly()
    assert all(each is None for each in inputs)


def test_an_input_that_is_written_after_its_use_raises_as_in_torch():
    def loss_fn(model, x):
        out = model(x)
        x.mul_(2)
        return out.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        quietly(layers(), torch.randn(5, 12), loss_fn, 1.0)


def test_an_error_in_its_kernel_parts_the_group_and_passes_the_loss_by(monkeypatch):
    product, handled = linear_layer.product, []

    def out_of_memory(rows, *rest):
        if len(rows) > 2:
            raise torch.OutOfMemoryError
        return product(rows, *rest)

    def loss_fn(model, x):
        try:
            return squash(model(x))
        except RuntimeError:
            handled.append(True)
            return x.sum()

    monkeypatch.setattr(linear_layer, "product", out_of_memory)
    assert_matches_loop(layers(), torch.randn(8, 12), loss_fn)
    assert not handled


def test_a_mode_around_the_engine_sees_its_kernels():
    model, x = layers(), torch.randn(5, 12)

    def flops(samples):
        with FlopCounterMode(display=False) as counter:
            clipped_gradients(model, x[:samples], loss_fn, max_grad_norm=1.0)
        return counter.get_total_flops()

    def loss_fn(model, x):
        return squash(model(x))

    flops(5)
    # Each sample has two products forward, and one backward.
    assert flops(5) - flops(4) >= 3 * 2 * 12 * 12
    with FlopCounterMode(display=False):
        assert_matches_loop(model, (x,))
