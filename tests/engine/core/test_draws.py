"""A sample's random numbers are its own, whatever becomes of the passes that it is in."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from dpcheck_engine._core import randomness
from dpcheck_engine._core.bounds import parse_bounds
from dpcheck_engine._fast import totals
from dpcheck_engine._penalty.search import Search
from dpcheck_engine.mechanism.gradients import accumulate
from tests.support.oracle import Net, assert_matches_loop, quietly, squash

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]


def forked(draw):
    def run(x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            return draw(x)

    return run


def seven():
    return torch.Generator().manual_seed(7)


SEEDED = {
    "own generator": (lambda x: x @ torch.randn(6, 6, generator=seven()), "vectorised"),
    "own generator on data": (lambda x: x * torch.bernoulli(x.sigmoid(), generator=seven()), "loop"),
    "forked permutation": (forked(lambda x: x[:, torch.randperm(6)]), "loop"),
    "forked dropout": (forked(F.dropout), "loop"),
}


@pytest.mark.parametrize("name", SEEDED)
def test_loss_that_seeds_itself(name):
    change, path = SEEDED[name]
    assert_matches_loop(nn.Linear(6, 3), (torch.randn(5, 6),), lambda m, b: squash(m(change(*b))), path=path)


def seeded_run(model, x, loss_fn):
    torch.manual_seed(1)
    random.seed(1)
    return quietly(model, x, loss_fn, 1.0)


DRAWS = {
    "dropout": F.dropout,
    "fused dropout": lambda h: torch.native_dropout(h, 0.3, True)[0],
    "large dropout": lambda h: F.dropout(h.expand(3000, 6).T).mean(1),
    "noise": lambda h: h + torch.randn(6) * torch.rand_like(h),
    "gamma": lambda h: h * torch.distributions.Gamma(h.detach().exp(), 1.0).sample(),
    "branch": lambda h: h if torch.rand(()) < 0.5 else F.dropout(h),
    "python": lambda h: h * random.random(),
    "checkpoint": lambda h: checkpoint(lambda t: F.dropout(t).sin(), h, use_reentrant=False),
    "reentrant checkpoint": lambda h: checkpoint(lambda t: F.dropout(t).sin(), h, use_reentrant=True),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("event", ["split", "loop", "doubt"])
def test_repeated_pass_draws_the_same(name, event, monkeypatch):
    def plain(model, x):
        return squash(DRAWS[name](model(x)))

    def eventful(model, x):
        loss = plain(model, x)
        if event == "split":
            bool(x.sum() > 0)
        elif event == "loop":
            x.numpy()
        return loss

    model, x = nn.Linear(6, 6), torch.randn(9, 6)
    want = seeded_run(model, x, plain)
    if event == "doubt":
        monkeypatch.setattr(totals, "_TOLERANCE", -1.0)
    got = seeded_run(model, x, eventful)
    assert (want.path, got.path) == ("vectorised", "loop" if event == "loop" else "vectorised")
    torch.testing.assert_close((got.sums, got.norms, got.losses), (want.sums, want.norms, want.losses))


def test_reentrant_checkpoint_replays_the_same_dropout():
    model, x = nn.Linear(6, 6), torch.randn(9, 6)
    plain = seeded_run(model, x, lambda m, x: squash(F.dropout(m(x)).sin()))
    saved = seeded_run(model, x, lambda m, x: squash(DRAWS["reentrant checkpoint"](m(x))))
    torch.testing.assert_close(saved.sums, plain.sums)


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_random_branch_is_taken_at_its_rate(rate):
    def loss_fn(model, x):
        return model.w * x.sum() * (1.0 if torch.rand(()) < rate else 0.0)

    model = Net(None, w=nn.Parameter(torch.zeros(())))
    results = [quietly(model, torch.ones(16, 1), loss_fn, 9.0) for _ in range(100)]
    assert {result.path for result in results} == {"vectorised"}
    assert sum(float(result.sums["w"]) for result in results) / 1600 == pytest.approx(rate, abs=0.03)


@pytest.mark.parametrize("path", ["vectorised", "loop"])
@pytest.mark.parametrize("kind", ["torch", "python", "numpy"])
def test_shared_generator_gives_every_sample_one_draw_and_moves_on(kind, path):
    generator, numpy = seven(), pytest.importorskip("numpy")
    draw = {"torch": lambda: torch.rand((), generator=generator), "python": random.random}

    def loss_fn(model, x):
        return squash(model(x) * draw.get(kind, numpy.random.rand)()) + (
            path == "loop" and 0 * x.numpy().size
        )

    model = nn.Linear(6, 3)
    first, second = (quietly(model, torch.ones(4, 6), loss_fn, 1.0) for _ in range(2))
    assert first.path == path
    torch.testing.assert_close(first.losses, first.losses[:1].expand(4))
    assert first.losses[0] != second.losses[0]


def test_physical_batches_and_steps_draw_anew():
    model, x = nn.Linear(6, 3), torch.ones(4, 6)

    def step():
        loss_fn, bounds = lambda m, x: squash(m(x) + torch.randn(3)), parse_bounds(model, 1.0)
        return accumulate(model, [x, x], loss_fn, bounds=bounds, search=Search([x])).losses

    assert len(torch.cat([step(), step()]).unique()) == 16


def test_loss_that_draws_nothing_leaves_the_generators():
    model, x = nn.Linear(6, 3), torch.ones(4, 6)
    before = torch.get_rng_state(), random.getstate()
    quietly(model, x, lambda m, x: squash(m(x)) + m.weight.square().sum(), 1.0)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


ATTRIBUTES = {
    "python": lambda m: random.random(),
    "numpy": lambda m: float(pytest.importorskip("numpy").random.rand()),
    "new seed": lambda m: torch.seed() / 2**64,
    "held by the model": lambda m: m.python.random() * m.numpy.random() * m.legacy.rand(),
}


@pytest.mark.parametrize("name", ATTRIBUTES)
@pytest.mark.parametrize("where", ["attribute", "buffer", "beside a kept input"])
def test_random_state_is_no_leak(name, where):
    def run(m, x):
        m.scale = ATTRIBUTES[name](m)
        if where == "buffer":
            m.store.fill_(m.scale)
        elif where == "beside a kept input":
            m.last = x
        return m.layer(x) * m.scale

    numpy = pytest.importorskip("numpy")
    held = {
        "python": random.Random(0),
        "numpy": numpy.random.default_rng(0),
        "legacy": numpy.random.RandomState(0),
    }
    model = Net(run, layer=nn.Linear(6, 3), **held)
    model.register_buffer("store", torch.zeros(()))
    first, second = (quietly(model, torch.ones(4, 6), lambda m, x: squash(m(x)), 1.0) for _ in range(2))
    assert first.path == "vectorised" and first.losses[0] != second.losses[0]


def test_loss_that_seeds_itself_is_not_sent_to_the_loop_by_chance():
    def loss(model, x):
        return squash(model(x) * (torch.seed() / 2**64))

    # The paths are compared once for each model, and two runs of the loop agree for about one model in 20.
    paths = {quietly(nn.Linear(6, 3), torch.ones(4, 6), loss, 1.0).path for _ in range(60)}
    assert paths == {"vectorised"}


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.99])
def test_dropout_keeps_the_share_that_plain_pytorch_does(run, rate):
    def loss(model, x):
        kept = torch.nn.functional.dropout(x, rate) != 0
        return model(x[:, :1]).sum(), kept

    kept = run(torch.nn.Linear(1, 1), torch.ones(8, 50_000), loss).extras.double()
    assert float(kept.mean()) == pytest.approx(1 - rate, abs=4 * (rate * (1 - rate) / 400_000) ** 0.5)
    assert (torch.corrcoef(kept) - torch.eye(8)).abs().max() < 0.03


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.uint8])
@pytest.mark.parametrize("rate", [0, 1e-12, 0.25, 1 - 1e-12, 1])
def test_a_mask_of_any_dtype_and_rate(run, dtype, rate):
    def loss(model, x):
        return model(x).sum(), torch.empty(1, 200, 100, dtype=dtype).mT.bernoulli_(rate)

    masks = run(torch.nn.Linear(1, 1), torch.ones(4, 1), loss).extras
    assert set(masks.unique().tolist()) <= {0, 1}
    assert float(masks.double().mean()) == pytest.approx(rate, abs=0.007 if rate == 0.25 else 1e-9)


def test_masks_differ_between_blocks_of_samples_and_between_layers(run, monkeypatch):
    monkeypatch.setattr(randomness, "_HOST_BLOCK", 3 * 64)

    def loss(model, x):
        return model(x).sum(), torch.stack([F.dropout(x), F.dropout(x)], 1)

    masks = run(torch.nn.Linear(64, 1), torch.ones(8, 64), loss).extras
    assert len(masks.flatten(0, 1).unique(dim=0)) == 16


def test_a_rate_out_of_range_is_refused(run):
    with pytest.raises(RuntimeError, match=r"p to be in \[0, 1\]"):
        run(torch.nn.Linear(1, 1), torch.ones(4, 1), lambda m, x: m(x.bernoulli_(1.5)).sum())
