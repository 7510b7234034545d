"""Draws that no mode sees must neither hide a fault in silence nor pass for one."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpcheck


def child():
    return numpy.random.default_rng(numpy.random.randint(2**31))


HELD = numpy.random.default_rng(0)
SHARED = {
    "a coin": lambda h: h * 2 if random.random() < 0.5 else h,
    "a scale": lambda h: h * numpy.random.uniform(0.5, 2),
    "a mask of features": lambda h: h * torch.from_numpy(HELD.random(h.shape[1]) < 0.8),
}
FOR_EACH_SAMPLE = {
    "noise": lambda h: h + 0.1 * torch.from_numpy(numpy.random.randn(*h.shape)).float(),
    "a scale for each": lambda h: h * torch.tensor([[1 + random.random()] for _ in range(len(h))]),
    "a generator that one draw seeds": lambda h: h * torch.tensor(child().random(h.shape)).float(),
    "coins from one word": lambda h: (
        h * (1 + torch.as_tensor(numpy.random.randint(2, size=(len(h), 1), dtype=bool)))
    ),
    "numbers that make no tensor": lambda h: torch.stack([row * (1 + random.random()) for row in h]),
    "on a path that a later pass takes": lambda h: (
        h * torch.tensor(HELD.random(h.shape)).float() if random.random() < 0.5 else h
    ),
    "both kinds": lambda h: h * random.random() + torch.from_numpy(HELD.random(h.shape)).float(),
}


class Net(nn.Module):
    def __init__(self, draw, codes_the_rows):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.draw, self.codes_the_rows = draw, codes_the_rows

    def forward(self, x):
        hidden = self.draw(self.first(x))
        if self.codes_the_rows:
            hidden = hidden + torch.arange(len(x))[:, None].sin()
        return self.last(hidden.tanh())


def report_of(draw, *, codes_the_rows):
    torch.manual_seed(0)
    batch = torch.randn(6, 4), torch.randint(3, (6,))
    return dpcheck.check(Net(draw, codes_the_rows), batch, lambda m, b: F.cross_entropy(m(b[0]), b[1]))


def owns_up(report):
    return any("can pass for chance" in assumption for assumption in report.assumptions)


@pytest.mark.parametrize("codes_the_rows", [False, True])
@pytest.mark.parametrize("name", SHARED)
def test_a_draw_that_all_samples_share_hides_nothing(name, codes_the_rows):
    report = report_of(SHARED[name], codes_the_rows=codes_the_rows)
    assert [finding.code for finding in report.findings] == ["DP202"] * codes_the_rows, str(report)
    assert not owns_up(report)


@pytest.mark.parametrize("name", FOR_EACH_SAMPLE)
def test_draws_for_each_sample_are_no_fault_and_the_report_says_what_they_hide(name):
    report = report_of(FOR_EACH_SAMPLE[name], codes_the_rows=False)
    assert report.ok and owns_up(report), str(report)


@pytest.mark.parametrize("is_heads", [False, True])
def test_a_fault_behind_a_coin_is_found_whichever_side_comes_first(is_heads):
    def draw(h):
        return h + torch.arange(len(h))[:, None].sin() if (random.random() < 0.5) == is_heads else h

    assert [finding.code for finding in report_of(draw, codes_the_rows=False).findings] == ["DP202"]
