"""No synthetic value reaches a kernel that rejects it: on a GPU, that would end the process's use of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpcheck_engine._core.ranges import check_ranges
from tests.support.cuda_kernels import Calls, aten
from tests.support.oracle import quietly

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:index_reduce")]


class Rejections(Calls):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **kwargs or {})
        except (RuntimeError, IndexError):
            self.counts[str(func)] += 1
            raise


def index(x):
    """In range for the records, whose values lie between 0.5 and 0.9."""
    return (2 * x[0]).long()


def asserted(x):
    torch._assert_async((x >= 0).all())
    return x


# Each takes values that a probe with negative numbers makes invalid.
USES = {
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(x),
    "poisson": torch.poisson,
    "normal": lambda x: torch.normal(x, x),
    "multinomial": lambda x: x * torch.multinomial(x, 1),
    "multinomial of zeros": lambda x: x * torch.multinomial(x.relu(), 1),
    "repeat_interleave": lambda x: x * x[0].repeat_interleave(index(x).clamp(max=0) + 1).sum(),
    "take": lambda x: x * x.take(index(x)),
    "put": lambda x: x.put(index(x), x[0], accumulate=True),
    "index_fill": lambda x: x.index_fill(1, index(x), 1.0),
    "index_reduce": lambda x: x.index_reduce(1, index(x), x, "amax"),
    "multi_margin_loss": lambda x: x * F.multi_margin_loss(x, index(x)[:1]),
    "embedding": lambda x: F.embedding(index(x), x.T).T,
    "gather": lambda x: x.gather(1, index(x)[None]),
    "indexing": lambda x: x[:, index(x)],
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x, x, reduction="none"),
    "when the paths are compared": lambda x: torch.bernoulli(x - 0.4),
    "an assertion on the device": asserted,
}


@pytest.mark.parametrize("name", USES)
def test_a_probe_stops_before_the_kernel(name, device):
    def loss_fn(model, x):
        return model(USES[name](x)).square().mean() + model.weight.square().sum()

    model, x = nn.Linear(3, 2, device=device), 0.5 + 0.4 * torch.rand(4, 3, device=device)
    with pytest.raises((RuntimeError, IndexError)):
        USES[name](torch.full((1, 3), -5.0))

    with Rejections() as rejections:
        result = quietly(model, x, loss_fn, 1.0)

    # Shapes are checked on the host.
    assert rejections.counts.keys() <= {"aten.addmm.default"}
    torch.testing.assert_close(result.penalty["weight"], 2 * model.weight.detach())


@pytest.mark.parametrize(
    "op, args",
    [
        (aten.normal.Tensor_float, ()),
        (aten.normal.Tensor_Tensor, (torch.ones(3),)),
        (aten.bernoulli.p, (0.3,)),
        (aten.bernoulli_.float, ()),
        (aten.repeat_interleave.self_int, (2,)),
        (aten.take.default, (torch.tensor([-3, 2]),)),
        (aten.index_fill.int_Scalar, (0, torch.tensor([-3, 2]), 1.0)),
    ],
    ids=str,
)
def test_what_a_kernel_takes_is_let_through(op, args):
    values = -torch.ones(3)
    check_ranges(op.overloadpacket, (values, *args))
    assert op(values, *args).isfinite().all()
