"""Text of many lengths takes few passes where padding changes nothing, and stays exact and bounded anyway."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from dpcheck_engine._fast import schedule
from tests.support.training import build, clipped_sum, flat, movement

pytestmark = pytest.mark.filterwarnings("ignore:noise_multiplier=0", "ignore:seed=")

LENGTHS = [3, 5, 8, 11, 16, 17, 20, 30, 33, 35, 39, 40]


@pytest.fixture
def passes(monkeypatch):
    """The shapes of the first field in each vectorised pass."""
    seen, run = [], schedule.run_together

    def counted(problem, data_free, batch, samples, note):
        seen.append((len(samples), batch.fields[0].value.shape[1]))
        return run(problem, data_free, batch, samples, note)

    monkeypatch.setattr(schedule, "run_together", counted)
    return seen


def records(lengths=LENGTHS):
    return [{"ids": torch.randint(2, 9, (n,)), "features": torch.randn(2), "label": n % 2} for n in lengths]


def collator(value=0, side="right"):
    def collate(records):
        rows = [each["ids"] for each in records]
        ids = pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)
        features = torch.stack([each["features"] for each in records])
        return ids, ids != value, features, torch.tensor([each["label"] for each in records])

    return collate


class Text(nn.Module):
    def __init__(self, pool, positions=64, dropout=0.0):
        super().__init__()
        self.pool, self.embed, self.places = pool, nn.Embedding(9, 4), nn.Embedding(positions, 4)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(4, 2)

    def forward(self, ids, mask):
        self.places(torch.arange(ids.shape[1]))
        hidden = self.embed(ids) + self.places((mask.cumsum(1) - 1).clamp(min=0))
        return self.head(self.pool(self.dropout(hidden.tanh()), mask[..., None], ids))


def masked(hidden, mask, ids):
    return (hidden * mask).sum(1) / mask.sum(1)


def loss(model, batch):
    return F.cross_entropy(model(*batch[:2]) + batch[2], batch[3])


def assert_exact(model, data, collate, passes, loss=loss, **options):
    training = build(model, data, loss, collate_fn=collate, **options)
    training.step()
    wanted = clipped_sum(model, [collate([each]) for each in data], loss) / len(data)
    passes.clear()
    torch.testing.assert_close(movement(training), wanted)
    return sorted(passes)


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_masked_model_takes_a_pass_for_each_fixed_length(passes, value, side):
    assert assert_exact(Text(masked), records(), collator(value, side), passes) == [(4, 64), (8, 32)]


def test_a_large_batch_repays_a_pass_for_the_lengths_between(passes):
    found = assert_exact(Text(masked), records(LENGTHS * 11), collator(), passes)
    assert found == [(33, 32), (44, 48), (55, 16)]


@pytest.mark.parametrize(("positions", "wanted"), [(50, [(4, 48), (8, 32)]), (20, [(5, 16)])])
def test_a_small_batch_is_padded_to_the_longest_length_that_the_model_takes(passes, positions, wanted):
    data = records([n for n in LENGTHS if n <= positions - 4])
    assert assert_exact(Text(masked, positions), data, collator(), passes) == wanted


def test_the_physical_batch_stays_within_its_limit(passes):
    found = assert_exact(Text(masked), records(), collator(), passes, max_physical_batch_size=3)
    assert found == [(1, 64), (2, 32), (3, 32), (3, 32), (3, 64)]


def test_long_records_are_padded_too_as_far_as_the_model_goes(passes):
    found = assert_exact(
        Text(masked, positions=300), records([130, 140, 200, 210, 290, 291]), collator(), passes
    )
    assert found == [(1, 290), (1, 291), (2, 192), (2, 256)]


def test_dropout_does_not_hide_the_mask(passes):
    build(Text(masked, dropout=0.5), records(), loss, collate_fn=collator()).step()
    assert {(4, 64), (8, 32)} <= set(passes)


def test_no_record_is_padded_past_what_the_model_accepts(passes):
    found = assert_exact(Text(masked, positions=40), records(), collator(), passes)
    assert found == [(1, 33), (1, 35), (1, 39), (1, 40), (8, 32)]


UNMASKED = {
    "mean": lambda hidden, mask, ids: hidden.mean(1),
    "max": lambda hidden, mask, ids: hidden.amax(1),
    "last": lambda hidden, mask, ids: hidden[:, -1],
    "divided by the width": lambda hidden, mask, ids: (hidden * mask).mean(1),
    "only in the gradient": lambda h, mask, ids: masked(h, mask, ids) + (h - h.detach()).sum(1),
}


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("pool", UNMASKED)
def test_a_model_that_sees_its_padding_keeps_the_exact_shapes(passes, pool, value):
    assert len(assert_exact(Text(UNMASKED[pool]), records(), collator(value), passes)) == len(LENGTHS)


def test_a_loss_that_begins_to_see_padding_is_exact_in_that_very_step(passes):
    model, data, collate = Text(masked), records(), collator()
    training = build(model, data, loss, collate_fn=collate)
    training.step()
    model.pool = UNMASKED["mean"]
    wanted = clipped_sum(model, [collate([each]) for each in data], loss) / len(data)
    torch.testing.assert_close(movement(training), wanted)


def test_raw_text_is_padded_as_its_tokeniser_pads(passes):
    def tokenise(texts):
        ids = [torch.tensor([2 + len(word) for word in text.split()]) for text in texts]
        return collator()([{"ids": each, "features": torch.zeros(2), "label": 0} for each in ids])

    texts = [" ".join("word"[: 1 + i % 4] for i in range(n)) for n in LENGTHS]
    assert len(assert_exact(Text(masked), texts, tokenise, passes)) == 2


def test_a_collator_for_one_record_works_as_before_and_keeps_no_trace_of_made_up_ones(passes):
    calls = []

    def collate(given):
        calls.append(given[0]["features"].tolist())
        (record,) = given
        return collator()([record])

    assert len(assert_exact(Text(masked), records(), collate, passes)) == len(LENGTHS)
    assert calls and [1, 1] not in calls


def unknown_words(texts):
    return pad_sequence([torch.tensor([{"xy": 3, "z": 4}.get(w, 0) for w in t.split()]) for t in texts], True)


def to_a_multiple(rows):
    return F.pad(ids := pad_sequence(rows, True), (0, -ids.shape[1] % 8))


def longest_first(rows):
    return pad_sequence(sorted(rows, key=len, reverse=True), True)


def tokens():
    return [torch.randint(2, 9, (n,)) for n in LENGTHS]


# Each has records, a collator, a model, and what its loss is the mean of.
FOOLED_A_SIMPLER_TRIAL = {
    "unknown words are padding": (
        lambda: [" ".join(["xy", "z"] * n) for n in range(2, 9)],
        unknown_words,
        lambda: nn.Embedding(9, 4),
        lambda model, ids: model(ids).mean(1),
    ),
    "padded already": (
        tokens,
        to_a_multiple,
        lambda: nn.ModuleList([nn.Embedding(9, 8), nn.Conv1d(8, 32, 3)]),
        lambda model, ids: model[1](model[0](ids).mT).amax(2),
    ),
    "normalised": (
        lambda: [torch.randn(n, 4) for n in LENGTHS],
        lambda rows: pad_sequence(rows, True),
        lambda: nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2)),
        lambda model, x: model(x).mean(1),
    ),
    "sorted": (
        tokens,
        longest_first,
        lambda: nn.Embedding(9, 4),
        lambda model, ids: masked(model(ids), ids[..., None] != 0, ids),
    ),
}


@pytest.mark.parametrize("name", FOOLED_A_SIMPLER_TRIAL)
def test_collators_and_models_that_hide_their_padding_from_a_constant_record(passes, name):
    data, collate, model, output = FOOLED_A_SIMPLER_TRIAL[name]
    found = assert_exact(model(), data(), collate, passes, lambda m, batch: output(m, batch).sin().mean())
    assert (found == [(4, 64), (8, 32)]) == (name == "sorted")


def test_records_that_cannot_be_made_up_keep_their_shapes(passes):
    data = [torch.eye(4)[:n].to_sparse() for n in (2, 3)]
    found = assert_exact(
        nn.Linear(4, 2), data, lambda rows: rows[0].to_dense()[None], passes, lambda m, x: m(x).sum()
    )
    assert len(found) == 2


def sly(hidden, mask, ids):
    sees_padding = ids.amax(1, keepdim=True) > 4
    return torch.where(sees_padding, hidden.mean(1) * ids.shape[1], masked(hidden, mask, ids))


def test_a_model_that_fools_the_trial_gets_a_warning_whose_remedy_works(passes):
    data = records(LENGTHS[2:4] * 2)
    with pytest.warns(UserWarning, match="padding changes a record's gradient.*public_record"):
        build(Text(sly), data, loss, collate_fn=collator()).step()
    assert len(assert_exact(Text(sly), data, collator(), passes, public_record=records([12])[0])) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:padding changes")
def test_a_model_that_fools_the_trial_is_bounded_whichever_record_is_removed():
    model, data = Text(sly), records([5, 5, 5, 7, 7, 7, 20, 40])

    def total(data):
        own = copy.deepcopy(model)
        build(own, data, loss, collate_fn=collator(), max_grad_norm=0.01).step()
        return len(data) * flat({name: p.grad for name, p in own.named_parameters()})

    moves = [(total(data) - total(data[:i] + data[i + 1 :])).norm() / 0.01 for i in range(len(data))]
    assert 0.99 < max(moves) < 1.001


def under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return loss(model, batch)


def passes_of_a_step(model, loss_fn, passes):
    training = build(model, records(), loss_fn, collate_fn=collator())
    training.step()
    passes.clear()
    training.step()
    return sorted(passes)


def test_autocast_s_rounding_does_not_hide_the_mask(passes):
    def rounded_by_length(hidden, mask, ids):
        """Exact sums would not change with the length."""
        offset = ids.shape[1] / 2
        return F.linear(masked(hidden, mask, ids) + offset, torch.eye(4)).float() - offset

    assert passes_of_a_step(Text(rounded_by_length), under_autocast, passes) == [(4, 64), (8, 32)]


def test_nor_does_it_hide_a_faint_leak_through_padding(passes):
    model = Text(lambda hidden, mask, ids: masked(hidden, mask, ids) + 0.002 * hidden.mean(1))
    assert passes_of_a_step(model, under_autocast, passes) == [(1, n) for n in LENGTHS]


def test_a_model_that_needs_autocast_is_padded_too(passes):
    model = Text(lambda *args: masked(*args).bfloat16())
    assert passes_of_a_step(model, under_autocast, passes) == [(4, 64), (8, 32)]


def test_as_much_rounding_as_a_pretrained_model_has_does_not_hide_the_mask(passes):
    def rounded_by_length(hidden, mask, ids):
        offset = 200.0 * ids.shape[1]
        return masked(hidden, mask, ids) + offset - offset

    assert passes_of_a_step(Text(rounded_by_length), loss, passes) == [(4, 64), (8, 32)]


def test_a_mask_that_is_dropped_only_under_autocast_is_noticed(passes):
    def pool(hidden, mask, ids):
        hidden = F.linear(hidden, torch.eye(4))
        return masked(hidden, mask, ids) if hidden.dtype is torch.float32 else hidden.sum(1)

    assert passes_of_a_step(Text(pool), under_autocast, passes) == [(1, n) for n in LENGTHS]
