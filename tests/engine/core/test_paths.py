"""Which path a sample takes, and that no other sample decides it."""

import copy

import pytest
import torch
from torch import nn

from dpcheck_engine import clipped_gradients
from dpcheck_engine._core.loop import Loop
from dpcheck_engine._fast.rules.registry import RULES
from tests.support.oracle import flat, quietly, squash

pytestmark = pytest.mark.usefixtures("float64")


def recovering(model, x):
    try:
        scale = torch.linalg.cholesky(50 - x.square().sum().view(1, 1)).sum()
    except RuntimeError:
        scale = -1.0
    return scale * squash(model(x))


@pytest.mark.parametrize(
    ("loss_fn", "alone"),
    [
        (recovering, [5]),
        (lambda m, x: squash(m(x)) + (0 * x.numpy().size if x.max() > 50 else 0), [5]),
        (lambda m, x: squash(m(x)) + 0 * x.sum().item(), []),
    ],
)
def test_only_the_sample_that_needs_the_loop_takes_it(loss_fn, alone, monkeypatch):
    model, x, taken = nn.Linear(4, 3), torch.randn(12, 4) / 2, []
    x[5] = 100
    want = clipped_gradients(model, x, loss_fn, max_grad_norm=1.0, path="loop")
    quietly(model, x[:0], loss_fn, 1.0)
    gradient = Loop._gradient
    monkeypatch.setattr(Loop, "_gradient", lambda self, batch, i: taken.append(i) or gradient(self, batch, i))
    torch.testing.assert_close(quietly(model, x, loss_fn, 1.0).sums, want.sums)
    assert taken == alone


# The wider layer's gradient is compared by its sketch.
@pytest.mark.parametrize("outputs", [3, 70_000])
def test_a_wrong_rule_is_found_on_a_synthetic_batch_and_the_loop_taken(outputs, monkeypatch):
    def loss_fn(model, x):
        return squash(model(x).tanh())

    model, x = nn.Linear(4, outputs, bias=False), torch.randn(6, 4)
    assert quietly(copy.deepcopy(model), x, loss_fn, 1.0).path == "vectorised"
    monkeypatch.setitem(
        RULES, torch.ops.aten.tanh.default, lambda group, op, x: group.fresh(x.rows.flip(0).exp())
    )
    want = clipped_gradients(model, x, loss_fn, max_grad_norm=1.0, path="loop")
    for _ in range(2):
        got = quietly(model, x, loss_fn, 1.0)
        assert got.path == "loop" and "differs from the loop on a synthetic batch" in got.reason
        torch.testing.assert_close(flat(got.sums), flat(want.sums))


@pytest.mark.filterwarnings("error")
def test_the_loop_that_was_asked_for_is_silent():
    result = clipped_gradients(
        nn.Linear(4, 3), torch.randn(2, 4), lambda m, x: squash(m(x)), max_grad_norm=1, path="loop"
    )
    assert (result.path, result.reason) == ("loop", None)
    with pytest.raises(ValueError, match='path must be "vectorised" or "loop", not \'slow\''):
        clipped_gradients(nn.Linear(4, 3), torch.randn(2, 4), squash, max_grad_norm=1, path="slow")
