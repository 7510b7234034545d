"""How a batch is split into samples."""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from tests.support.oracle import assert_matches_loop, quietly, squash

pytestmark = pytest.mark.usefixtures("float64")

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    y: object
    mask: torch.Tensor | None = None


def matched(value):
    match value:
        case [_]:
            return 3
        case _:
            return 1


CONTAINERS = {
    "list": (lambda x, y: [x, y], lambda b: b),
    "namedtuple": (Pair, lambda b: (b.x, b.y)),
    "dataclass": (Record, lambda b: (b.x, b.y)),
    "ordered dict": (lambda x, y: OrderedDict(x=x, y=y), lambda b: b.values()),
    "default dict": (lambda x, y: defaultdict(list, x=x, y=y), lambda b: b.values()),
    "user dict": (lambda x, y: UserDict(x=x, y=y), lambda b: b.data.values()),
    "nested": (lambda x, y: {"a": [None, (x,)], "b": {"c": y}}, lambda b: (b["a"][1][0], b["b"]["c"])),
    "unread names": (lambda x, y: {"x": x, "y": y, "id": ["n"] * len(x)}, lambda b: ({**b}["x"], b["y"])),
    "type test": (lambda x, y: (x, y.tolist()), lambda b: (b[0], 1 + isinstance(b[1], list))),
    "exact type test": (lambda x, y: (x, y.tolist()), lambda b: (b[0], 1 + (type(b[1]) is list))),
    "test for a tensor": (lambda x, y: (x, ["n"] * len(x)), lambda b: (b[0], 2 + torch.is_tensor(b[1]))),
    "test of an array": (lambda x, y: (x, y.numpy()), lambda b: (b[0], 2 + torch.is_tensor(b[1]))),
    "test of an entry": (lambda x, y: (x, ["n"] * len(x)), lambda b: (b[0], 1 + isinstance(b[1][0], str))),
    "matched": (lambda x, y: (x, y.tolist()), lambda b: (b[0], matched(b[1]))),
    "missing entries": (
        lambda x, y: (x, [None if n % 2 else "n" for n in y.tolist()]),
        lambda b: (b[0], 1 + (b[1][0] is None)),
    ),
}

READ_IN_PYTHON = {
    "list of numbers": (lambda x, y: (x, y.tolist()), lambda b: (b[0], torch.tensor(b[1]))),
    "tuple of strings": (lambda x, y: [x, tuple(map(str, y.tolist()))], lambda b: (b[0], int(b[1][0]))),
    "lists of lists": (lambda x, y: (x, [[1] * n for n in y.tolist()]), lambda b: (b[0], len(b[1][0]))),
    "array": (lambda x, y: (x.numpy(), y), lambda b: (torch.from_numpy(b[0]), b[1])),
    "type of an entry": (lambda x, y: (x, y.tolist()), lambda b: (b[0], 1 + (type(b[1][0]) is int))),
    "type of an array": (lambda x, y: (x, y.numpy()), lambda b: (b[0], len(type(b[1]).__name__))),
    "matched entry": (lambda x, y: (x, [[n] for n in y.tolist()]), lambda b: (b[0], matched(b[1][0]))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CONTAINERS, *READ_IN_PYTHON])
def test_containers(name):
    pack, unpack = (CONTAINERS | READ_IN_PYTHON)[name]
    x, y = torch.randn(4, 3), torch.arange(1, 5)

    def loss_fn(model, batch):
        assert type(batch) is type(pack(x, y))
        own_x, own_y = unpack(batch)
        return squash(model(own_x) * own_y)

    samples = [pack(x[i : i + 1], y[i : i + 1]) for i in range(4)]
    path = "vectorised" if name in CONTAINERS else "loop"
    assert_matches_loop(nn.Linear(3, 2), pack(x, y), loss_fn, samples=samples, path=path)


@pytest.mark.slow
def test_batch_encoding():
    transformers = pytest.importorskip("transformers")
    ids = torch.randint(9, (4, 3))
    samples = [transformers.BatchEncoding({"input_ids": ids[i : i + 1]}) for i in range(4)]
    batch = transformers.BatchEncoding({"input_ids": ids})
    assert_matches_loop(
        nn.Embedding(9, 2), batch, lambda m, b: squash(m(b.to("cpu").input_ids)), samples=samples
    )


def test_loss_may_change_its_own_copy():
    batch = {"x": torch.randn(4, 3)}
    before = batch["x"].clone()

    def loss_fn(model, batch):
        x = batch.pop("x").mul_(2)
        return squash(model(x)) + 0 * x.sum().item()

    quietly(nn.Linear(3, 2), batch, loss_fn, 1.0)
    assert torch.equal(batch["x"], before)


X = torch.zeros(4, 3)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (
            {"x": X, "table": torch.zeros(7)},
            r"`batch\['table'\]` has leading size 7, but `batch\['x'\]` has 4",
        ),
        ((X, ["a", "b"]), r"`batch\[1\]` has leading size 2"),
        (
            {"x": X, "boxes": [torch.zeros(n) for n in (4, 1, 2, 3)]},
            r"`batch\['boxes'\]\[1\]` has leading size",
        ),
        (Record(X, torch.tensor(1.0)), r"`batch.y` has no axes"),
        (Pair(X, 0.5), r"`batch.y` is of type float, which cannot be split"),
        ({"x": X, "name": "abcd"}, r"`batch\['name'\]` is of type str"),
        ({"x": pack_sequence([X])}, r"`batch\['x'\]` is a PackedSequence"),
        ([X.to_sparse()], r"`batch\[0\]` is a sparse or nested tensor"),
        ([[1, 2], [3, 4]], "could be samples or fields"),
        ({}, "no tensor or list"),
        (None, "no tensor or list"),
    ],
)
def test_what_cannot_be_split_is_named(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quietly(nn.Linear(3, 2), batch, lambda m, b: m.bias.sum(), 1.0)


class SizedPair(Pair):
    def __len__(self):
        return len(self.x)


class MaskedPair(Pair):
    def __new__(cls, x, y):
        made = super().__new__(cls, x, y)
        made.mask = x > 0
        return made


@pytest.mark.parametrize("kind, path", [(SizedPair, "vectorised"), (MaskedPair, "loop")])
def test_a_named_tuple_keeps_its_own_length_and_attributes(kind, path):
    def loss_fn(model, batch):
        return squash(model(batch.x * (batch.mask if kind is MaskedPair else len(batch))) + batch.y)

    x, y = torch.randn(5, 3), torch.randn(5, 2)
    samples = [kind(x[i : i + 1], y[i : i + 1]) for i in range(5)]
    assert_matches_loop(nn.Linear(3, 2), kind(x, y), loss_fn, samples=samples, path=path)
