"""The checker's run of the bundled engine: its sums against the loop's, and what it refuses."""

import itertools
import os
import random
import re
import subprocess
import sys
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import dpcheck
from dpcheck.checker.measurements.bundled_engine import run_bundled_engine
from dpcheck.checker.running.runner import Runner
from dpcheck.tracing.batches import read_batch
from dpcheck_engine._core.clipping import Totals
from dpcheck_engine._fast.rules import RULES
from dpcheck_engine._fast.totals import GroupTotals
from tests.support.cases import Net, mlp

# Far from the values of any synthetic batch, so that the engine's own comparison does not meet it.
RARE = 77.0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch_of(n=5):
    x = torch.randn(n, 6)
    x[:, 0] = RARE
    return x, torch.randint(3, (n,))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0] / RARE), batch[1])


def with_penalty(model, batch):
    return loss_fn(model, batch) + 0.01 * sum(p.square().sum() for p in model.parameters())


def with_dropout():
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 3))


def check(model, loss=loss_fn, batch=None):
    return dpcheck.check(model, batch or batch_of(), loss, engine="dpcheck")


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def private(model, loss=loss_fn, **options):
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.1), TensorDataset(*batch_of(8))
    settings = {"batch_size": 8, "max_grad_norm": 1.0, "noise_multiplier": 1.0}
    return dpcheck.make_private(model, optimizer, data, loss, **settings | options)


def line_of(finding):
    with open(finding.file, encoding="utf-8") as file:
        return file.readlines()[finding.line - 1].strip()


def plant_wrong_rule(monkeypatch, factor=-3.0, dtypes=(torch.float32, torch.float64, torch.bfloat16)):
    def divide(group, op, input, other):
        rows = group.rows(input)
        is_wrong = rows.dtype in dtypes and (rows == RARE).any()
        return group.fresh(op(rows, other) * (factor if is_wrong else 1))

    right = RULES.get(torch.ops.aten.div.Tensor)

    def rule(group, op, input, other):
        if isinstance(other, float) and other == RARE:
            return divide(group, op, input, other)
        return right(group, op, input, other) if right else NotImplemented

    monkeypatch.setitem(RULES, torch.ops.aten.div.Tensor, rule)


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [mlp, with_dropout])
@pytest.mark.parametrize("loss", [loss_fn, with_penalty])
@pytest.mark.parametrize("factor", [-3.0, 1.2])
def test_a_rule_that_is_wrong_only_on_real_values(make_model, loss, factor, monkeypatch):
    plant_wrong_rule(monkeypatch, factor)
    report = check(make_model(), loss)
    (finding,) = errors(report)
    assert finding.code == "DP602" and "DP601" not in str(report)
    assert re.search(r"\d% off the one-sample loop's, measured", finding.effect)
    assert finding.help.startswith('pass path="loop"') and "0.weight" in finding.parameters


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_rule_in_other_precisions(dtype, monkeypatch):
    plant_wrong_rule(
        monkeypatch, dtypes=(torch.float32,) if dtype is torch.float32 else (dtype, torch.float64)
    )
    x, y = batch_of()
    assert [finding.code for finding in errors(check(mlp().to(dtype), batch=(x.to(dtype), y)))] == ["DP602"]


@pytest.mark.slow
def test_the_remedy_works(monkeypatch):
    plant_wrong_rule(monkeypatch)
    with pytest.raises(dpcheck.CheckError, match=r'DP602[\s\S]*path="loop"'):
        private(mlp())
    private(mlp(), path="loop").step()


@pytest.mark.slow
def test_the_loop_path_is_checked_without_the_vectorised_pass():
    program = (
        "import sys, torch, dpcheck\n"
        "model = torch.nn.Linear(2, 2)\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "dpcheck.make_private(model, optimizer, torch.randn(8, 2), lambda m, x: m(x).square().mean(),\n"
        "    batch_size=4, max_grad_norm=1.0, noise_multiplier=1.0, path='loop').step()\n"
        "sys.exit('dpcheck_engine._fast' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [mlp, with_dropout])
def test_a_fault_in_the_clipping_that_both_paths_share(make_model, monkeypatch):
    start = Totals.__init__

    def with_loose_bounds(totals, *args):
        start(totals, *args)
        totals._limits *= 1.2

    monkeypatch.setattr(Totals, "__init__", with_loose_bounds)
    (finding,) = errors(check(make_model()))
    assert finding.code == "DP602" and "gets this batch wrong too" in finding.help
    with pytest.raises(dpcheck.CheckError, match="DP602"):
        private(make_model(), path="loop")


@pytest.mark.slow
def test_a_fault_in_the_clipping_of_larger_groups(monkeypatch):
    add = GroupTotals._add_parts

    def unclipped(totals, gradients, weights):
        add(totals, gradients, torch.ones_like(weights) if weights.shape[1] > 2 else weights)

    monkeypatch.setattr(GroupTotals, "_add_parts", unclipped)
    (finding,) = errors(check(mlp()))
    assert finding.code == "DP602" and finding.help.startswith('pass path="loop"')


def warming_up():
    calls = 0

    def loss(model, batch):
        nonlocal calls
        calls += 1
        return loss_fn(model, batch) * calls

    return loss


def drawing_from(make, draw):
    def build():
        generator = make(0)
        return lambda m, b: loss_fn(m, (b[0] + torch.as_tensor(draw(generator, b[0].shape)).float(), b[1]))

    return build


def on_inputs(change):
    return lambda: lambda m, b: loss_fn(m, (change(b[0]), b[1]))


HARMLESS = {
    "penalty": lambda: with_penalty,
    "large penalty": lambda: lambda m, b: loss_fn(m, b) + 1e6 * m[0].weight.square().sum(),
    "counter": warming_up,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16)(with_penalty),
    "normal noise": on_inputs(lambda x: x + 30 * torch.randn_like(x)),
    "uniform mask": on_inputs(lambda x: x * (torch.rand(x.shape) > 0.2)),
    "integers": on_inputs(lambda x: x * torch.randint(1, 9, x.shape)),
    "bernoulli": on_inputs(lambda x: x * torch.bernoulli(torch.full_like(x, 0.7))),
    "native dropout": on_inputs(lambda x: torch.native_dropout(x, 0.3, True)[0]),
    "alpha dropout": on_inputs(lambda x: F.alpha_dropout(x, 0.3, True)),
    "gumbel": on_inputs(lambda x: RARE * F.gumbel_softmax(x / RARE)),
    "rrelu": on_inputs(lambda x: F.rrelu(-x, training=True)),
    "python": on_inputs(lambda x: x * random.random()),
    "numpy": on_inputs(lambda x: x * torch.from_numpy(numpy.random.rand(*x.shape)).float()),
    "torch generator": drawing_from(
        lambda seed: torch.Generator().manual_seed(seed), lambda g, shape: torch.randn(shape, generator=g)
    ),
    "numpy generator": drawing_from(numpy.random.default_rng, lambda g, shape: g.normal(size=shape)),
    "python generator": drawing_from(random.Random, lambda g, shape: g.random()),
}


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [mlp, with_dropout])
@pytest.mark.parametrize("name", HARMLESS)
def test_compared_without_a_false_alarm(name, make_model):
    report = check(make_model(), HARMLESS[name]())
    assert report.ok, str(report)
    of_chance = ["can pass for chance" in assumption for assumption in report.assumptions]
    assert of_chance == ([True] if name in ("numpy", "numpy generator") else []), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    x, y = batch_of()
    report = check(with_dropout().to(dtype), with_penalty, (x.to(dtype), y))
    assert report.ok and not report.assumptions, str(report)


def test_gradients_that_cancel():
    x = torch.randn(2, 6)
    report = check(nn.Linear(6, 1, bias=False), lambda m, b: m(b[0]).mean(), (torch.cat([x, -x]),))
    assert report.ok and not report.assumptions, str(report)


def test_a_sample_whose_loss_alone_is_not_finite():
    x, y = batch_of()
    y[1] = -100
    report = check(mlp(), batch=(x, y))
    assert report.ok and not report.assumptions, str(report)


def test_the_report_says_where_nothing_could_be_compared():
    report = check(mlp(), lambda m, b: 0 * loss_fn(m, b))
    assert report.ok and "sums were not compared" in report.assumptions[0]


def test_a_loss_that_differs_from_itself_is_not_blamed_on_the_engine():
    model, steps = mlp(), itertools.count(1)
    runner = Runner(model, model, lambda m, b: loss_fn(m, (b[0] * next(steps), b[1])))
    with runner.borrowed():
        run = run_bundled_engine(
            runner, read_batch(batch_of(), batch_first=True), "vectorised", hooks_edit=False
        )
    assert run.wrong_sum is None and "varying results" in run.not_compared


@pytest.mark.slow
def test_hidden_state_is_reported_at_the_loss(tmp_path):
    counter = str(tmp_path / "calls")

    def drifting(model, batch):
        with open(counter, "a") as file:
            file.write(".")
        return loss_fn(model, batch) + os.path.getsize(counter)

    (finding,) = errors(check(mlp(), drifting))
    assert finding.code == "DP303" and "cannot be put back" in finding.message
    assert line_of(finding).startswith("def drifting")


@pytest.mark.slow
def test_a_refusal_points_at_the_write():
    def counting(model, batch):
        total = batch[0].sum()
        model.seen = getattr(model, "seen", 0) + total
        return loss_fn(model, batch)

    (finding,) = errors(check(mlp(), counting))
    assert finding.code == "DP303" and "`seen`" in finding.message
    assert line_of(finding).startswith("model.seen =")


def test_state_in_a_closure_that_only_the_engine_refuses():
    last = {}

    def shifted(model, batch):
        x, y = batch
        # Only a batch of one sample reads it, and the checker's search for leaks runs none.
        shift = last.get("Ada Lovelace", 0.0) if len(x) == 1 else 0.0
        mean = x.mean()
        last["Ada Lovelace"] = mean
        return loss_fn(model, (x + shift, y))

    report = check(mlp(), shifted)
    (finding,) = errors(report)
    assert finding.code == "DP303" and "`last`" in finding.message
    assert line_of(finding).startswith("last[") and "Lovelace" not in repr(report.findings)


@pytest.mark.slow
@pytest.mark.parametrize("value", [lambda x: x.sum(), lambda x: x.sum().item(), lambda x: {"n": [x.sum()]}])
def test_reports_hold_no_keys(value):
    def remembering(model, batch):
        model.cache[batch["name"][0]] = value(batch["x"])
        return model(batch["x"]).square().mean()

    model = Net(lambda m, x: m.fc(x), fc=nn.Linear(6, 3), cache={})
    names = ["Ada Lovelace", "A. Turing", "Grace Hopper"]
    report = check(model, remembering, {"x": torch.randn(3, 6), "name": names})
    assert "`cache`" in str(report) and model.cache == {}
    assert not re.search("Lovelace|Turing|Hopper", repr(report.findings))


class Metric:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.0


@pytest.mark.slow
def test_a_loss_may_log_outside_the_model():
    log, metric = [], Metric()

    def logging_loss(model, batch):
        loss = loss_fn(model, batch)
        log.append(loss.item())
        metric.total += loss.item()
        return loss

    report = check(mlp(), logging_loss)
    assert report.ok and not report.assumptions, str(report)
    training = private(mlp(), logging_loss)
    assert log == [] and metric.total == 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        training.step()
    assert len(log) == 8
    assert any("`metric.total`" in str(warning.message) for warning in caught)


@pytest.mark.slow
def test_held_generators_are_put_back():
    held = random.Random(0), numpy.random.default_rng(0), numpy.random.RandomState(0)
    check(mlp(), lambda m, b: loss_fn(m, b) * (1 + sum(generator.random() for generator in held)))
    fresh = random.Random(0), numpy.random.default_rng(0), numpy.random.RandomState(0)
    assert [each.random() for each in held] == [each.random() for each in fresh]
