"""Where memory is spared: the cross-entropy, a bias's gradient, pooling's indices, and halves of a batch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode

from dpcheck_engine import clipped_gradients
from dpcheck_engine._base import fast_internals
from dpcheck_engine._fast import parts, schedule
from tests.support.oracle import assert_matches_loop, squash

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]


def hooked(hook, uses=1):
    def loss_fn(scores, labels):
        logs = scores.log_softmax(1)
        logs.register_hook(hook)
        return sum(F.nll_loss(logs, labels.roll(use)) for use in range(uses))

    return loss_fn


def with_its_gradient(scores, labels):
    loss = F.cross_entropy(scores, labels)
    return loss + torch.autograd.grad(loss, scores, create_graph=True)[0].square().sum()


def with_saved_tensors_kept(scores, labels):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.detach()) or kept[-1], lambda t: t):
        loss = F.cross_entropy(scores, labels)
    scores.register_hook(lambda grad: grad * kept[0])
    return loss


def with_logs_read_later(scores, labels):
    logs = scores.log_softmax(1)
    scores.register_hook(lambda grad: grad * logs.detach())
    return F.nll_loss(logs, labels)


class TwoBackwardPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, labels):
        ctx.save_for_backward(scores, labels)
        return 0 * scores.sum()

    @staticmethod
    def backward(ctx, grad):
        scores, labels = ctx.saved_tensors
        with torch.enable_grad():
            loss = F.cross_entropy(scores := scores.detach().requires_grad_(), labels)
        first = torch.autograd.grad(loss, scores, retain_graph=True)[0]
        return grad * (first + torch.autograd.grad(loss, scores)[0]), None


class Keeping(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten._log_softmax.default:
            self.logs = result
        return result


def with_logs_kept_by_a_mode(scores, labels):
    with Keeping() as mode:
        loss = F.cross_entropy(scores, labels)
    scores.register_hook(lambda grad: grad * mode.logs)
    return loss


LOSSES = {
    "mean": F.cross_entropy,
    "weighted, with a label ignored": lambda s, y: F.cross_entropy(
        s, y, torch.arange(1.0, 6), ignore_index=2
    ),
    "unreduced": lambda s, y: F.cross_entropy(s, y, reduction="none").square().sum(),
    "smoothed": lambda s, y: F.cross_entropy(s, y, label_smoothing=0.2),
    "classes on the second of three axes": lambda s, y: F.cross_entropy(s.T[None], y[None]),
    "softmax over the positions": lambda s, y: F.nll_loss(s.log_softmax(0), y),
    "no softmax": lambda s, y: F.nll_loss(s.tanh(), y),
    "scores read again": lambda s, y: F.cross_entropy(s, y) + s.logsumexp(1).square().mean(),
    "a hook reads the gradient": hooked(lambda grad: grad.abs().sum() * grad),
    "a hook writes it": hooked(lambda grad: grad.mul_(3)),
    "a hook writes the sum of two": hooked(lambda grad: grad.mul_(3), uses=2),
    "a hook reshapes it in place": hooked(lambda grad: grad.unsqueeze_(0).squeeze_(0)),
    "a loss and its gradient": with_its_gradient,
    "a hook keeps what is saved": with_saved_tensors_kept,
    "the logs are read later": with_logs_read_later,
    "a mode keeps the logs": with_logs_kept_by_a_mode,
    "two backward passes": TwoBackwardPasses.apply,
    "soft labels": lambda s, y: F.cross_entropy(s, s.flip(0).softmax(1)),
    "a gradient penalty": lambda s, y: (
        torch.autograd.grad(F.cross_entropy(s, y), s, create_graph=True)[0].square().sum()
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("chunk", [1, parts.CHUNK])
def test_a_gradient_that_is_overwritten_matches_the_loop(name, chunk, monkeypatch):
    monkeypatch.setattr(parts, "CHUNK", chunk)
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    labels = torch.randint(5, (6, 4)).index_fill(1, torch.tensor(0), 1)
    assert_matches_loop(model, (torch.randn(6, 4, 5), labels), lambda m, b: LOSSES[name](m(b[0])[0], b[1][0]))


def test_a_bias_gradient_that_a_hook_may_write_has_memory_of_its_own():
    def loss_fn(model, batch):
        bias = 2 * model.bias
        bias.register_hook(lambda grad: grad.clamp_(-0.1, 0.1))
        return F.linear(batch[0], model.weight, bias).sin().sum()

    assert_matches_loop(nn.Linear(5, 5), (torch.randn(6, 5),), loss_fn)


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def with_indices_written(x):
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    indices.data.floor_divide_(2)
    return values * indices


def with_an_alias_reshaped(x):
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    alias = indices.data
    alias.transpose_(2, 3)
    return values * indices + values * alias


def pooled_and_differentiated(x):
    return torch.autograd.grad(squash(F.max_pool2d(x, 2)), x, create_graph=True)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(torch.cat([x, x.cos()]), 2).sum(),
        lambda x: F.max_pool2d(x, 2).transpose(1, 3).reshape(-1),
        unpooled,
        with_indices_written,
        with_an_alias_reshaped,
        pooled_and_differentiated,
    ],
)
@pytest.mark.parametrize("chunk", [1, parts.CHUNK])
def test_pooling_whose_indices_are_kept_narrow_matches_the_loop(pool, chunk, monkeypatch):
    monkeypatch.setattr(parts, "CHUNK", chunk)
    assert_matches_loop(nn.Conv2d(2, 16, 1), torch.randn(5, 2, 6, 6), lambda m, x: squash(pool(m(x))))


@pytest.mark.parametrize("height", [128, 130])
def test_pooling_at_the_edge_of_narrow_indices(height):
    images = torch.randn(3, 1, height, 256)
    assert_matches_loop(nn.Conv2d(1, 16, 1), images, lambda m, x: F.max_pool2d(m(x), 2).sin().mean())


def allocations(model, batch, loss_fn):
    return allocations_of(lambda: clipped_gradients(model, batch, loss_fn, max_grad_norm=1.0))


def allocations_of(call):
    """Return the bytes that a call takes, and gives back, in order."""
    with profile(profile_memory=True) as trace:
        call()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() for event in events if event.name() == "[memory]"]


def test_the_cross_entropy_s_gradient_takes_no_memory_of_its_own(monkeypatch):
    if not fast_internals.saves_plainly():
        pytest.skip("this torch does not tell whether there are hooks on saved tensors")
    monkeypatch.setattr(parts, "CHUNK", 1)
    batch = torch.randn(16, 3, 4), torch.randint(500, (16, 3))
    sizes = allocations(nn.Linear(4, 500), batch, lambda m, b: F.cross_entropy(m(b[0][0]), b[1][0]))
    # The scores, and their logs.
    assert sizes.count(16 * 3 * 500 * 8) == 2


def test_pooling_makes_no_wide_indices_for_the_whole_batch(monkeypatch):
    monkeypatch.setattr(parts, "CHUNK", 1)
    model, x = nn.Conv2d(1, 16, 1).float(), torch.randn(7, 1, 6, 6).float()
    sizes = allocations(model, x, lambda m, x: F.max_pool2d(m(x), 2).sin().sum())
    assert 7 * 16 * 9 * 2 in sizes and 7 * 16 * 9 * 8 not in sizes


def test_comparing_the_paths_holds_one_copy_of_the_model():
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(8)))
    sizes = allocations(model, torch.randn(2, 600), lambda m, x: squash(m(x)))
    assert 1 < max(itertools.accumulate(sizes)) / sum(p.nbytes for p in model.parameters()) < 1.6


def deep_and_narrow():
    return nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(128, 128), nn.ReLU())))


def test_a_large_batch_takes_little_more_than_a_plain_pass():
    """Each layer's input and output gradient are kept, which is twice what autograd saves here."""
    model, x = deep_and_narrow(), torch.randn(200, 16, 128)
    plain = max(itertools.accumulate(allocations_of(lambda: model(x).sum().backward())))
    assert max(itertools.accumulate(allocations(model, x, lambda m, x: m(x).sum()))) < 1.3 * plain


@pytest.mark.parametrize(
    "make_model, shape, passes",
    [
        (deep_and_narrow, (201, 16, 128), [100, 101]),
        (deep_and_narrow, (100, 16, 128), [100]),
        (lambda: nn.Linear(2048, 2048), (100, 24, 2048), [100]),
    ],
    ids=["much is kept", "little is kept", "the sum would outweigh the gain"],
)
def test_a_batch_is_halved_only_where_that_spares_memory(make_model, shape, passes, monkeypatch):
    model, sizes, run = make_model(), [], schedule.run_together
    monkeypatch.setattr(schedule, "run_together", lambda *args: sizes.append(len(args[3])) or run(*args))
    clipped_gradients(model, torch.randn(shape), lambda m, x: m(x).sum(), max_grad_norm=1.0)
    assert sizes == [2, *passes]


def test_filters_are_halved_where_the_loss_refuses_a_synthetic_batch(monkeypatch):
    def strict(model, x):
        assert (x > 100).all()
        return model(x).sum()

    sizes, run = [], schedule.run_together
    monkeypatch.setattr(schedule, "run_together", lambda *args: sizes.append(len(args[3])) or run(*args))
    clipped_gradients(nn.Conv2d(256, 256, 3), 101 + torch.rand(30, 256, 3, 3), strict, max_grad_norm=1.0)
    assert sizes == [15, 15]
