"""A kept template's pass is spared only where that cannot change the result."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from engine.oracle import flat
from torch import nn

from dpcheck_engine import LoopFallbackWarning, StateLeakError
from dpcheck_engine._core.bounds import parse_bounds
from dpcheck_engine._penalty.template import Template
from dpcheck_engine.mechanism.gradients import accumulate

pytestmark = pytest.mark.usefixtures("float64")


def make_batch(size=4, length=3, label=0):
    return {"x": torch.randn(size, length, 4, dtype=torch.float64), "y": torch.full((size,), label)}


def data(model, batch):
    return F.cross_entropy(model(batch["x"]).mean(1), batch["y"])


def l2(model):
    return model[0].weight.square().sum()


class Run:
    """Takes a first step with `before` as its loss, and keeps the template for the next ones."""

    def __init__(self, before=data, dropout=0.0):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(dropout), nn.Tanh(), nn.Linear(6, 3))
        self.model.register_buffer("count", torch.zeros(()))
        self.template = Template(make_batch(1))
        self.step(before, make_batch())

    def step(self, loss_fn, *batches):
        self.calls = 0

        def counted(model, batch):
            self.calls += 1
            return loss_fn(model, batch)

        bounds = parse_bounds(self.model, 0.5)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LoopFallbackWarning)
            warnings.filterwarnings("ignore", ".*catches the error of an op")
            return accumulate(self.model, batches, counted, bounds=bounds, template=self.template)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_plain_loss_is_called_once_for_each_physical_batch(dropout):
    run = Run(dropout=dropout)
    run.step(data, make_batch(5), make_batch(2))
    assert run.calls == 2


@pytest.mark.parametrize(
    ("loss_fn", "batch"),
    [
        (data, make_batch(length=5)),
        (data, make_batch() | {"flag": None}),
        (data, make_batch() | {"x": torch.randn(4, 3, 4, dtype=torch.float64, requires_grad=True)}),
        (lambda m, b: data(m, b) * (2 if b["y"] else 1), make_batch()),
        (lambda m, b: data(m, b) * len(b["y"].nonzero()), make_batch()),
    ],
)
def test_the_template_runs_where_the_samples_may_take_another_path(loss_fn, batch):
    run = Run(loss_fn)
    run.step(loss_fn, batch)
    assert run.calls == 2


def counting(model, batch):
    model.count += 1
    return data(model, batch)


def returned_later(late):
    def loss_fn(model, batch):
        own = data(model, batch)
        return (own, own + l2(model))[late]

    return loss_fn


def through_a_handler(model, batch):
    try:
        own = data(model, batch) + torch.zeros(1)[batch["y"]].sum()
    except IndexError:
        own = data(model, batch) + l2(model)
    return own


def behind(call):
    """A plain tensor takes the call, and the samples' stand-in raises."""

    def loss_fn(model, batch):
        loss = data(model, batch)
        with contextlib.suppress(Exception):
            call(batch["x"])
            loss = loss + l2(model)
        return loss

    return loss_fn


def with_a_retry(model, batch):
    with contextlib.suppress(RuntimeError):
        model[0].weight.t().view(-1)
    return data(model, batch)


def scaled(by):
    return lambda m, b: data(m, b) + by(b) * l2(m)


# The loss of the first step, that of the second, and whether the second then has a penalty.
CHANGES = {
    "a penalty begins": (data, lambda m, b: data(m, b) + l2(m), True),
    "one that was computed is now returned": (returned_later(False), returned_later(True), True),
    "one is no longer detached": (lambda m, b: data(m, b) + l2(m).detach(), returned_later(True), True),
    "one begins that a new tensor scales": (data, scaled(lambda b: b["x"].new_ones(())), True),
    "one begins on the template's branch": (data, lambda m, b: data(m, b) + (l2(m) if b["y"] else 0), False),
    "one begins beside a branch": (data, lambda m, b: data(m, b) * (2 if b["y"] else 1) + l2(m), True),
    "one begins behind a format": (data, behind(lambda x: f"{x.sum():.3f}"), True),
    "one begins behind a subclass": (data, behind(lambda x: x.as_subclass(torch.Tensor)), True),
    "one begins beside an old handler": (with_a_retry, lambda m, b: with_a_retry(m, b) + l2(m), True),
    "a counter begins": (data, counting, False),
    "a factor stops reading data": (
        scaled(lambda b: b["x"].mean()),
        scaled(lambda b: torch.ones(())),
        False,
    ),
    "a handler begins to add one": (lambda m, b: data(m, b) + torch.zeros(1).sum(), through_a_handler, False),
}
BATCHES = [
    (),
    (make_batch(0),),
    (make_batch(),),
    (make_batch(label=1),),
    (make_batch(length=5), make_batch()),
]


@pytest.mark.parametrize("name", CHANGES)
def test_no_record_decides_the_penalty_or_the_state(name):
    before, after, has_penalty = CHANGES[name]
    for batches in BATCHES:
        run = Run(before)
        result = run.step(after, *batches)
        wanted = {"0.weight": 2 * run.model[0].weight} if has_penalty else {}
        torch.testing.assert_close(result.penalty, wanted)
        assert run.model.count == (after is counting)


@pytest.mark.parametrize("batches", BATCHES[::2])
def test_a_term_that_the_graph_hides_is_found_at_a_fixed_step(batches):
    before, after, _ = CHANGES["a factor stops reading data"]
    run = Run(before)
    assert [bool(run.step(after, *batches).penalty) for _ in range(18)] == [False] * 15 + [True] * 3


@pytest.mark.parametrize("name", [name for name in CHANGES if CHANGES[name][2]] + ["a counter begins"])
def test_the_sums_are_those_of_a_new_template(name):
    before, after, _ = CHANGES[name]
    run, batch = Run(before), make_batch()
    fresh = copy.copy(run)
    fresh.template = Template(batch)
    torch.testing.assert_close(flat(run.step(after, batch).sums), flat(fresh.step(after, batch).sums))


def test_a_late_write_of_data_is_refused():
    def leaking(model, batch):
        model.count += batch["x"].sum()
        return data(model, batch)

    run = Run()
    with pytest.raises(StateLeakError, match="count"):
        run.step(leaking, make_batch())
    assert run.model.count == 0
