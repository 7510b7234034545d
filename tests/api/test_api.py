"""`check` and `assert_ok` as a program uses them."""

import collections
import copy
import dataclasses
import gc
import random
import subprocess
import sys
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpcheck
from dpcheck_engine._base.source import claim_as_user_code
from tests.support.cases import Net, mlp


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch_of(n):
    return torch.randn(n, 6), torch.randint(3, (n,))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def errors(report):
    return {finding.code for finding in report.findings if finding.severity == "error"}


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 6, 64, 300])
def test_any_batch_size(size):
    assert dpcheck.check(mlp(), batch_of(size), loss_fn).findings == []
    centred = dpcheck.check(mlp(), batch_of(size), lambda m, b: loss_fn(m, (b[0] - b[0].mean(0), b[1])))
    assert errors(centred) == {"DP202"}
    assert errors(dpcheck.check(mlp(), batch_of(size), lambda m, b: loss_fn(m, b) * len(b[0]))) == {"DP204"}


@pytest.mark.slow
@pytest.mark.parametrize("row", [0, 40, 250])
def test_a_fault_that_one_row_shows(row):
    x, y = torch.randn(256, 4, 6), torch.randint(3, (256, 4))
    y[row, 1:] = -100
    assert errors(dpcheck.check(mlp(), (x, y), lambda m, b: F.cross_entropy(m(b[0]).mT, b[1]))) == {"DP203"}


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, y: [x, y], tuple),
        (Pair, lambda b: (b.x, b.y)),
        (Record, lambda b: (b.x, b.y)),
        (lambda x, y: collections.UserDict(x=x, y=y), lambda b: (b["x"], b["y"])),
        (lambda x, y: {"in": [(x,)], "y": y, "none": None}, lambda b: (b["in"][0][0], b["y"])),
        (
            lambda x, y: {"x": x, "y": list(map(str, y.tolist()))},
            lambda b: (b["x"], torch.tensor([*map(int, b["y"])])),
        ),
        (lambda x, y: (list(x), y), lambda b: (torch.stack(b[0]), b[1])),
        (lambda x, y: (x.numpy(), y.numpy()), lambda b: tuple(map(torch.from_numpy, b))),
    ],
)
def test_kinds_of_batch(pack, unpack):
    batch = pack(*batch_of(4))
    assert dpcheck.check(mlp(), batch, lambda m, b: loss_fn(m, unpack(b))).ok
    assert errors(dpcheck.check(mlp(), batch, lambda m, b: loss_fn(m, unpack(b)).sqrt())) == {"DP202"}


def test_assert_ok_raises_with_the_report():
    with pytest.raises(dpcheck.CheckError, match=r"error\[DP204\]") as raised:
        dpcheck.assert_ok(mlp(), batch_of(4), lambda m, b: m(b[0]).square().sum())
    assert str(raised.value) == str(raised.value.report)
    assert dpcheck.assert_ok(mlp(), batch_of(4), lambda m, b: m(b[0]).square().sum(), loss_reduction="sum").ok


@pytest.mark.slow
def test_assert_ok_raises_under_optimisation():
    program = (
        "import dpcheck, torch\n"
        "dpcheck.assert_ok(torch.nn.Linear(2, 2), torch.randn(3, 2), lambda m, x: m(x).square().sum())"
    )
    done = subprocess.run([sys.executable, "-OO", "-c", program], capture_output=True, text=True)
    assert "CheckError" in done.stderr and "DP204" in done.stderr


def state_of(model):
    tables = [
        {k: copy.copy(v) for k, v in vars(m).items() if "hook" in k or k == "training"}
        for m in model.modules()
    ]
    tensors = [
        (t.data_ptr(), t.dtype, t.tolist(), t.requires_grad, dict(vars(t)))
        for t in model.state_dict(keep_vars=True).values()
    ]
    gradients = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
    names = [sorted(vars(module)) for module in model.modules()]
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
    return tables, tensors, gradients, names, generators, torch.get_default_dtype()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["opacus", "opacus-ghost", "dpcheck"])
@pytest.mark.parametrize("middle", [nn.Identity, lambda: nn.BatchNorm1d(8)])
def test_checking_changes_nothing(engine, middle):
    model = nn.Sequential(nn.Linear(6, 8), middle(), nn.Dropout(), nn.Linear(8, 3))
    nn.init.zeros_(model[3].weight)
    model[2].register_forward_hook(lambda *args: None)
    batch = batch_of(4)
    loss_fn(model, batch).backward()
    model.eval()
    before, data = state_of(model), batch[0].clone()

    def overwriting_loss(model, batch):
        scores = model(batch[0].mul_(2))
        return F.cross_entropy(scores - scores.max(), batch[1])

    with torch.no_grad():
        report = dpcheck.check(model, batch, overwriting_loss, engine=engine)
    assert report.ok == (middle is nn.Identity)
    assert state_of(model) == before
    assert torch.equal(batch[0], data)


def test_a_failing_loss_changes_nothing():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))
    batch = batch_of(4)
    before = state_of(model)
    with pytest.raises(dpcheck.CannotCheckError, match="cannot be run on the batch: RuntimeError") as raised:
        dpcheck.check(model, batch, lambda m, b: (m(b[0]) @ b[0]).sum())
    assert raised.value.place.file == __file__
    assert state_of(model) == before


@pytest.mark.slow
def test_a_loss_that_closes_over_the_parameters():
    model = mlp()
    weights = list(model.parameters())
    report = dpcheck.check(
        model, batch_of(4), lambda _, b: loss_fn(model, b) + sum(w.norm() for w in weights)
    )
    assert errors(report) == {"DP102"}


@pytest.mark.slow
def test_state_in_the_loss_is_found_and_restored():
    seen = [0.0]

    def remembering_loss(model, batch):
        seen.append(batch[0].mean().item())
        return loss_fn(model, (batch[0] + seen[-2], batch[1]))

    assert errors(dpcheck.check(mlp(), batch_of(4), remembering_loss)) == {"DP302"}
    assert seen == [0.0]


@pytest.mark.slow
def test_lazy_layers_stay_lazy():
    model = nn.Sequential(nn.LazyLinear(8), nn.ReLU(inplace=True), nn.LazyLinear(3))
    assert errors(dpcheck.check(model, batch_of(4), loss_fn)) == {"DP403"}
    assert nn.parameter.is_lazy(model[0].weight)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_precisions(dtype):
    x, y = batch_of(4)
    assert dpcheck.check(mlp().to(dtype), (x.to(dtype), y), loss_fn).ok
    assert errors(dpcheck.check(mlp().to(dtype), (x.to(dtype), y), lambda m, b: loss_fn(m, b).log())) == {
        "DP202"
    }


def test_a_batch_size_written_into_the_model():
    report = dpcheck.check(mlp(), batch_of(200), lambda m, b: loss_fn(m, (b[0].view(200, 6), b[1])))
    assert errors(report) == {"DP408"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"batch": batch_of(1)}, "holds 1 sample"),
        ({"batch": 3}, "holds no tensor"),
        ({"model": "net"}, "must be a torch.nn.Module, not str"),
        ({"model": mlp().requires_grad_(False)}, "no trainable parameter"),
        ({"loss_fn": lambda m, b: m(b[0])}, r"shape \[4, 3\]; it must be one number"),
        ({"loss_fn": lambda m, b: 1.0}, "returned float"),
        ({"loss_fn": lambda m, b: loss_fn(m, b) / 0}, "not finite"),
        ({"optimizer": "adam"}, "must be a torch optimizer"),
        ({"engine": "fastdp"}, "engine must be one of"),
        ({"loss_reduction": "none"}, "must be 'mean' or 'sum'"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        dpcheck.check(**{"model": mlp(), "batch": batch_of(4), "loss_fn": loss_fn} | arguments)


def test_reports_hold_no_values_from_the_batch():
    batch = {"x": torch.full((4, 6), 7.31942), "name": ["Ada Lovelace"] * 4}

    def picky_loss(model, batch):
        if len(batch["x"]) == 1:
            raise ValueError(f"{batch['name'][0]} has {batch['x'][0, 0].item()} and {batch['x']}")
        return model(batch["x"]).square().mean()

    (finding,) = dpcheck.check(mlp(), batch, picky_loss).findings
    assert finding.code == "DP408"
    assert "Lovelace" not in repr(finding) and "7.31" not in repr(finding)


def test_the_measured_size_is_the_dropped_share():
    model = Net(lambda m, x: m.fc(x).tanh() @ m.fc.weight, fc=nn.Linear(6, 6))
    x, y = batch_of(4)
    whole, dropped = (
        torch.autograd.grad(F.cross_entropy(hidden @ model.fc.weight, y), model.fc.weight)[0]
        for hidden in (model.fc(x).tanh(), model.fc(x).tanh().detach())
    )
    (finding,) = dpcheck.check(model, (x, y), loss_fn).findings
    assert f"({dropped.norm() / whole.norm():.0%} of its length" in finding.effect
    assert finding.parameters == ("fc.weight",)
    assert finding.help.endswith("use the bundled engine: `from dpcheck import PrivacyEngine`")


@pytest.mark.slow
def test_a_check_keeps_nothing_alive():
    model = mlp()
    dpcheck.check(model, batch_of(4), lambda m, b: loss_fn(m, b) + m[0].weight.norm())
    alive = weakref.ref(model[0])
    del model
    gc.collect()
    assert alive() is None


def test_each_path_gets_its_own_finding():
    def alternate(m, x):
        m.calls += 1
        if m.calls % 2:
            return m.fc(x - x.amax(0))
        return m.fc(x - x.mean(0))

    first, second = dpcheck.check(Net(alternate, fc=nn.Linear(6, 3), calls=0), batch_of(4), loss_fn).findings
    assert (first.code, second.code, second.line - first.line) == ("DP202", "DP202", 1)


def test_naming_a_torch_function_as_the_loss_does_not_make_torch_the_users_code():
    claim_as_user_code(F.__file__)
    (finding,) = dpcheck.check(
        mlp(), batch_of(4), lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="sum")
    ).findings
    assert finding.file == __file__
