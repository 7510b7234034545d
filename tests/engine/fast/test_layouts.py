"""Strides decide what is a view and what a copy, so the vectorised pass must have those of one sample."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from dpcheck_engine import clipped_gradients
from dpcheck_engine._fast import functions
from dpcheck_engine._fast.batching import Batching
from dpcheck_engine._fast.per_sample import Group, PerSample
from dpcheck_engine._fast.rules import layouts
from tests.engine.fast.test_layers import LAYERS
from tests.engine.fast.test_ops import CASES
from tests.support.oracle import Net, assert_matches_loop, parameter, quietly, squash

pytestmark = [pytest.mark.filterwarnings("ignore:Using padding="), pytest.mark.slow]
N = 3
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(t):
    if t.ndim in FORMATS:
        return t.clone(memory_format=FORMATS[t.ndim])
    return t.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "channels last": channels_last,
    "sliced": lambda t: torch.stack([t, t], -1)[..., 0],
}


def outline(op, result):
    return str(op), [(tuple(t.shape), t.stride()) for t in tree_leaves(result) if torch.is_tensor(t)]


class Plain(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.ops.append(outline(op, result))
        return result


@pytest.fixture
def assert_same_strides(monkeypatch):
    """Compare every op's result in the vectorised pass, forward and backward, with a plain run's."""
    ops, results, original = [], [], Batching.__torch_dispatch__

    def record(self, op, types, args=(), kwargs=None):
        result = original(self, op, types, args, kwargs)
        ops.append(outline(op, result))
        results.extend(t for t in tree_leaves(result) if isinstance(t, PerSample))
        return result

    monkeypatch.setattr(Batching, "__torch_dispatch__", record)
    # As one node it has no ops to compare, so it has a test of its own.
    monkeypatch.setattr(functions, "linear", lambda _, *args, **kwargs: F.linear(*args, **kwargs))

    def compare(model, x, loss_fn, *, backward=True):
        ops.clear()
        results.clear()
        found = clipped_gradients(model, x, loss_fn, max_grad_norm=1.0)
        assert found.path == "vectorised", found.reason
        sample, seed = x[:1].clone(), torch.ones(())
        with Plain() as plain:
            loss = loss_fn(model, sample)
            if backward:
                torch.autograd.grad(loss, list(model.parameters()), seed, allow_unused=True)
        # The engine adds a few ops of its own.
        remaining = iter(ops)
        for op in plain.ops:
            assert op in remaining, (op, [other for other in ops if other[0] == op[0]])
        assert [t.rows.stride()[1:] for t in results] == [t.stride() for t in results]
        return found

    return compare


# For a write into a view of any tensor subclass, autograd runs other ops than for a plain tensor.
WRITE_A_VIEW = {"circular", "view changed in place"}


def around(layer, shape):
    """Give a layer its input, and its output's gradient, in some layout."""

    def run(m, x):
        out = tree_leaves(m.layer(m.arrange(x * m.gain)))[0]
        if out.requires_grad:
            out.register_hook(m.arrange)
        return out

    return Net(run, layer=layer, gain=parameter(*shape), arrange=LAYOUTS["contiguous"])


def squashed(model, x):
    return squash(model(x))


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(*x.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4))


def network():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1)),
        *(nn.Conv2d(16, 1, 1), nn.Conv2d(1, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Flatten()),
    )


MODULES = LAYERS | {
    "network": (network, (3, 6, 6)),
    "channels-last network": (lambda: network().to(memory_format=torch.channels_last), (3, 6, 6)),
    "channels-last 3d": (lambda: nn.Conv3d(2, 3, 2).to(memory_format=torch.channels_last_3d), (2, 3, 4, 3)),
    "attention": (Attention, (5, 24)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), (5, 8)),
    "log-softmax": (lambda: nn.LogSoftmax(1), (3, 4, 2)),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_has_the_strides_of_one_sample(name, layout, assert_same_strides):
    make, shape = MODULES[name]
    model, x = around(make(), shape), torch.randn(N, *shape)
    wanted = clipped_gradients(copy.deepcopy(model), x, squashed, max_grad_norm=1.0)
    model.arrange = LAYOUTS[layout]
    found = assert_same_strides(model, x, squashed, backward=name not in WRITE_A_VIEW)
    # Not the loop: with one image in mixed layouts, torch's own batch norm has a wrong gradient.
    torch.testing.assert_close(found.sums, wanted.sums, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 6), (3, 6), (1, 1, 6), (2, 3, 6), (1, 2, 3, 6), (2, 1, 1, 6)])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("arranged", ["input", "weight", "gradient"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_linear_layer_as_one_node_has_the_strides_of_one_sample(shape, has_bias, arranged, layout):
    def arrange(name, tensor):
        return LAYOUTS[layout](tensor) if name == arranged else tensor

    def order(tensor):
        """A number that only these strides give, by which a result is scaled."""
        steps = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
        return 1 + sum(step / (7 + axis) ** 2 for axis, step in enumerate(steps))

    def loss_fn(model, x):
        given = [arrange("input", x[0] * model[0]), arrange("weight", 2 * model[1]), 2 * model[2]]
        out = F.linear(*given[: 2 + has_bias])
        out.register_hook(lambda grad: arrange("gradient", grad))
        for tensor in given:
            tensor.register_hook(lambda grad: grad * order(grad))
        return squash(out) * order(out)

    model = nn.ParameterList([parameter(6), parameter(8, 6), parameter(8)]).double()
    assert_matches_loop(model, torch.randn(N, *shape).double(), loss_fn)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_op_has_the_strides_of_one_sample(name, layout, assert_same_strides):
    def loss_fn(model, x):
        return squash(CASES[name](*(LAYOUTS[layout](p * x[0]) for p in model)))

    model = nn.ParameterList(torch.randn(4, 4, 4) for _ in range(2))
    assert_same_strides(model, torch.randn(N, 4, 4, 4), loss_fn, backward=name not in WRITE_A_VIEW)


def last(t):
    return {"memory_format": FORMATS[t.ndim]}


MAKERS = {
    "to": lambda t: t.to(**last(t)),
    "to another dtype": lambda t: t.float().to(torch.float64, **last(t)),
    "contiguous": lambda t: t.contiguous(**last(t)),
    "clone": lambda t: t.clone(**last(t)),
    "empty_like": lambda t: torch.empty_like(t, **last(t)).copy_(t),
    "zeros_like": lambda t: torch.zeros_like(t, **last(t)).add_(t),
    "full_like": lambda t: torch.full_like(t, 2, **last(t)).mul_(t),
    "preserved": lambda t: channels_last(t).clone().tanh() + 1,
    "and back": lambda t: channels_last(t).contiguous(),
    "with a shared operand": lambda t: channels_last(torch.ones(t.shape)) * t,
    "joined": lambda t: torch.cat([channels_last(t)] * 2, 1),
    "padded": lambda t: F.pad(channels_last(t), (1, 1)),
    "upsampled": lambda t: F.interpolate(channels_last(t), scale_factor=2),
    "with no rule": lambda t: F.channel_shuffle(channels_last(t), 1),
    "with gaps": lambda t: t.new_empty_strided(t.shape, [2 * step for step in t.stride()]).copy_(t),
}


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("shape", [(3, 4, 2), (3, 2, 4, 2), (1, 4, 2), (3, 1, 1)])
def test_a_write_reaches_what_it_does_in_the_loop(name, shape, assert_same_strides):
    def loss_fn(model, x):
        made = MAKERS[name](x * 1)
        views_or_copies = made.flatten(1), made.contiguous(), made.contiguous(**last(made))
        made.sub_(0.5)
        return squash([each * model.gain for each in views_or_copies])

    model, x = Net(None, gain=parameter(1)), torch.randn(N, *shape)
    assert_same_strides(model, x, loss_fn)
    assert_matches_loop(model, x, loss_fn)


def test_a_format_for_another_rank_is_the_users_error():
    def loss_fn(model, x):
        return model(x.clone(memory_format=torch.channels_last)).sum()

    with pytest.raises(RuntimeError, match="rank 4"):
        quietly(nn.Linear(2, 2), torch.randn(N, 3, 2), loss_fn, 1.0)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("shape", [(16, 3, 3), (16, 9, 9)])
def test_a_deferred_gradient_is_written_out_in_its_own_layout(shape):
    def hook(grad):
        grad = 2 * grad
        grad.flatten(1).mul_(3)
        return grad

    def run(m, x):
        weight = m.weight * 1
        weight.register_hook(hook)
        return F.conv2d(channels_last(x), weight)

    assert_matches_loop(Net(run, weight=parameter(40, 16, 3, 2)), (torch.randn(N, *shape),))


@pytest.mark.usefixtures("float64")
def test_a_convolution_that_is_used_again_keeps_one_gradient(monkeypatch):
    lengths, original = [], Group.defer

    def defer(self, parts, *rest):
        lengths.append(len(parts))
        return original(self, parts, *rest)

    monkeypatch.setattr(Group, "defer", defer)
    layer = nn.Conv2d(2, 2, 3, padding=1)
    assert_matches_loop(nn.Sequential(layer, layer, layer), (torch.randn(N, 2, 6, 6),))
    assert max(lengths) == 1


@pytest.mark.usefixtures("float64")
def test_checkpoints_add_up_a_convolution_that_they_share():
    def run(m, x):
        return checkpoint(m.layer, checkpoint(m.layer, x * m.gain, use_reentrant=True), use_reentrant=True)

    model = Net(run, layer=nn.Conv2d(2, 2, 3, padding=1), gain=parameter(1))
    assert_matches_loop(model, (torch.randn(N, 2, 6, 6),))


@pytest.mark.usefixtures("float64")
def test_finding_the_strides_does_not_repeat_a_write(monkeypatch):
    def run(m, x):
        mean, variance = x.new_zeros(3), x.new_ones(3)
        return F.batch_norm(x, mean, variance, m.weight, training=True) + mean[:, None]

    monkeypatch.setattr(layouts, "_strides_by_form", {})
    assert_matches_loop(Net(run, weight=parameter(3)), (torch.randn(N, 3, 4),))


def test_strides_are_found_once_for_each_form_and_few_are_kept(monkeypatch):
    def step(scale, length):
        x = torch.randn(N, length, 2)
        clipped_gradients(nn.Linear(2, 2), x, lambda m, x: (scale * m(x)).sin().sum(), max_grad_norm=1.0)
        return len(layouts._strides_by_form)

    monkeypatch.setattr(layouts, "_strides_by_form", {})
    assert step(0.5, 3) == step(0.6, 3) < step(0.6, 4)
    monkeypatch.setattr(layouts, "_MOST_FORMS", 5)
    assert step(0.6, 5) <= 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (1, 8), (4, 8)])
@pytest.mark.parametrize("shared", ["input", "gradient"])
@pytest.mark.parametrize("activation", [F.gelu, F.silu, F.mish, F.elu, F.softplus, F.hardswish, F.logsigmoid])
def test_an_activation_with_a_data_free_operand(activation, shared, shape, dtype):
    def loss_fn(model, x):
        if shared == "input":
            return (activation(model.gain) * x[0]).sum()
        return (activation(model.gain * x[0]) * torch.full(shape, 2, dtype=dtype)).sum()

    model, x = Net(None, gain=parameter(*shape)).to(dtype), torch.randn(N, *shape, dtype=dtype)
    assert_matches_loop(model, x, loss_fn, tolerance=2e-4 if dtype is torch.float32 else 5e-2)
