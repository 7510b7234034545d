"""A steady loop gets its outputs from the engine's pass, and no step may be the worse for it."""

import pytest
import torch
from torch.utils.data import default_collate

from dpcheck.integrations.drop_in import run as runs
from tests.support.loops import Loop, records, run

pytestmark = pytest.mark.slow

SAMPLES = [[0, 1], [2, 3, 4], [5, 6], [1, 7], [0, 3, 6], [2, 5]]
SETUP = """
import copy
teacher, weight = Net(), torch.ones(3)
class Scaled(nn.Module):
    scale = 1
    def forward(self, out):
        return self.scale * out.square().mean()
scaled = Scaled()"""
# What happens in the fourth step alone, after the model's call.
SURPRISES = [
    "pass",
    "out = out * 2",
    "scaled.scale = -1",
    "weight[0] = -1",
    "weight.data[0] = -1",
    "teacher.head.bias.data.add_(1)",
    "net.scale = -1",
    "net.head.bias.data.add_(1)",
    "optimizer.max_grad_norm = 0.01",
    "out = out + model(x)",
    "out /= 3",
    "out = out + torch.autograd.grad(out.sum() / len(x), net.head.bias, create_graph=True)[0].square()",
]


@pytest.fixture
def served(monkeypatch):
    found, real = [], runs.served
    monkeypatch.setattr(runs, "served", lambda *args: found.append(args) or real(*args))
    return found


@pytest.mark.parametrize("surprise", SURPRISES)
def test_steps_are_as_without_it(surprise, served, monkeypatch):
    body = f"out = model(x)\nif step == 3:\n    {surprise}\nscaled((out - teacher(x)) * weight).backward()"
    loop = Loop(body, f"{SETUP}\nteacher.requires_grad_(False)")
    ahead = run(loop, SAMPLES)
    assert len(served) >= 2
    monkeypatch.setattr(runs, "can_be_served", lambda *_: False)
    plain = run(loop, SAMPLES)
    assert ahead.codes == plain.codes
    torch.testing.assert_close(ahead.gradients, plain.gradients, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("inputs", ["x", "x * (1 + (step == 3))"])
def test_the_outputs_are_those_of_the_batch(inputs, served):
    loop = Loop(f"out = model({inputs})\ncriterion(out, y).backward()", after="log.append(out.detach())")
    scope = run(loop, SAMPLES).scope
    assert len(served) >= 1
    for step, (sample, got) in enumerate(zip(SAMPLES, scope["log"], strict=True)):
        x = default_collate([records()[index][0] for index in sample])
        torch.testing.assert_close(got, scope["net"](eval(inputs, {"x": x, "step": step})))


COUNTING = """
net.register_buffer("calls", torch.zeros(()))
net.counts, net.turns = False, 0
def count(module, args, out):
    if module.counts:
        module.calls += 1
        module.turns += 1
        module.last = out.detach()
    return out * (1 + module.calls)
net.register_forward_hook(count)"""


def test_a_write_that_begins_in_a_steady_loop_is_made_once(served, monkeypatch):
    loop = Loop("net.counts = step == 3\ncriterion(model(x), y).backward()", COUNTING)
    ahead = run(loop, SAMPLES)
    assert served and not ahead.codes and ahead.scope["net"].calls == ahead.scope["net"].turns == 1
    monkeypatch.setattr(runs, "can_be_served", lambda *_: False)
    torch.testing.assert_close(ahead.gradients, run(loop, SAMPLES).gradients, atol=1e-6, rtol=1e-5)
