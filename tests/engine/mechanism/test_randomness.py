"""The stream, the sampler and the normals. Keys are fixed, so no test can fail by chance."""

import math

import pytest
import torch
from torch import nn

from dpcheck_engine._base.generators import secretly_seeded
from dpcheck_engine.mechanism import noise, sampling
from dpcheck_engine.mechanism.keystream import Keys, Stream
from dpcheck_engine.mechanism.noise import Normals, add_from_generator, scale_and_add_noise
from dpcheck_engine.mechanism.sampling import poisson_sample
from tests.support.training import build


def stream(number=0):
    return Stream(bytes([number]) * 32)


def distance_from_normal(values):
    """The Kolmogorov-Smirnov statistic, scaled so that chance passes 1.95 once in 1000."""
    expected = torch.special.ndtr(values.double().sort().values)
    return float((expected - torch.arange(len(values)) / len(values)).abs().max()) * math.sqrt(len(values))


def test_the_stream_is_aes_256_of_a_counter():
    # AES-256 of the zero block under the zero key, from NIST's known answers.
    assert stream().read(16).hex() == "dc95c078a2408989ad48a21492842087"
    parts = stream()
    assert parts.read(7) + parts.read(299_993) == stream().read(300_000)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_integers_are_the_stream_of_a_key_that_serves_once_on_any_processor(monkeypatch, capability):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    source, keys = stream(), stream()
    for count in (7, 300_000, 7):
        # GCM keeps the first two values of the counter for its tag.
        wanted = Stream(keys.read(32)).read(32 + count)[32:]
        assert bytes(source.integers(count, torch.uint8).tolist()) == wanted


def test_keys_repeat_only_for_the_same_seed_rank_purpose_and_step():
    assert Keys(None, 0).key("noise", 0) != Keys(None, 0).key("noise", 0)
    assert Keys(1, 0).key("noise", 0) == Keys(1, 0).key("noise", 0)
    keys = {Keys(s, r).key(p, n) for s in (0, 1) for r in (0, 1) for p in ("noise", "sample") for n in (0, 1)}
    assert len(keys) == 16


def test_torch_gets_a_whole_secret_state_and_its_own_back():
    before, seen = torch.get_rng_state(), []
    for number in (0, 0, 1):
        with secretly_seeded(bytes([number]) * 32):
            seen.append(torch.randn(20_000))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(seen[0], seen[1])
    assert (seen[0] != seen[2]).all()
    assert distance_from_normal(seen[0]) < 1.95


@pytest.mark.slow
@pytest.mark.parametrize(("taken", "of"), [(1, 2), (1, 3), (1, 256), (1, 1000), (3, 70_000), (999, 1000)])
def test_the_rate_is_exact_also_below_one_digit(taken, of):
    count, rate = (4_000_000 if taken / of < 0.01 else 400_000), taken / of
    sample = poisson_sample(stream(), range(count), taken, of)
    assert abs(len(sample) - count * rate) < 4 * math.sqrt(count * rate * (1 - rate))
    assert sample == sorted(set(sample))


@pytest.mark.slow
def test_records_are_taken_evenly_and_independently(monkeypatch):
    monkeypatch.setattr(sampling, "_CHUNK", 16)
    source, draws, size, rate = stream(), 3000, 40, 0.3
    taken = torch.zeros(draws, size)
    for row in taken:
        row[poisson_sample(source, range(size), 12, size)] = 1
    assert (taken.mean(0) - rate).abs().max() < 4 * math.sqrt(rate * (1 - rate) / draws)
    assert (taken.T.corrcoef() - torch.eye(size)).abs().max() < 4.5 / math.sqrt(draws)
    assert taken.sum(1).var() == pytest.approx(size * rate * (1 - rate), rel=0.1)


def test_a_share_yields_only_its_own_records():
    assert poisson_sample(stream(), range(1, 10, 3), 10, 10) == [1, 4, 7]
    assert {index % 3 for index in poisson_sample(stream(), range(1, 999, 3), 1, 2)} == {1}
    assert poisson_sample(stream(), range(1, 1, 2), 1, 2) == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_normals_are_normal_and_independent(dtype):
    values = torch.zeros(2_000_001, dtype=dtype)
    scale_and_add_noise([values], 1.0, 1.0, stream(), on_host=False)
    assert distance_from_normal(values[:500_000]) < 1.95
    assert values.std() == pytest.approx(1, abs=0.002)
    for beyond in (2, 3, 4):
        expected = len(values) * math.erfc(beyond / math.sqrt(2))
        assert abs(int((values.abs() > beyond).sum()) - expected) < 4 * math.sqrt(expected)
    # The two values of a pair, and the same place in the next chunk.
    pairs = noise._PAIRS_PER_THREAD * torch.get_num_threads()
    for lag in (1, min(pairs, 500_000), min(2 * pairs, 500_000)):
        for series in (values, values.square()):
            assert torch.stack([series[lag:], series[:-lag]]).corrcoef()[0, 1].abs() < 0.004


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_normals_have_the_precision_of_the_sum(dtype):
    values = Normals(stream(), 1000, dtype).draw(1.0)
    assert values.dtype == dtype
    assert torch.equal(values.float().to(dtype), values) == (dtype == torch.float32)


def noised_repeatedly(sums, scale, deviation, times):
    """Return a row for each element. Two may share a cell by chance, but not under every key."""
    columns = []
    for number in range(times):
        copies = [total.clone() for total in sums]
        scale_and_add_noise(copies, scale, deviation, stream(number), on_host=False)
        columns.append(
            torch.cat([(torch.view_as_real(t) if t.is_complex() else t).flatten() for t in copies])
        )
    return torch.stack(columns, dim=1)


@pytest.mark.parametrize("sizes", [[0], [1], [7, 0, 64, 3], [129, 130], [1] * 70])
def test_no_value_is_used_twice_wherever_the_chunks_end(sizes, monkeypatch):
    monkeypatch.setattr(noise, "_PAIRS_PER_THREAD", 4)
    sums = [torch.zeros(size, dtype=torch.float64) for size in sizes]
    rows = noised_repeatedly(sums, 1.0, 1.0, times=6).abs().tolist()
    assert all(max(row) > 0.01 for row in rows) and len(set(map(tuple, rows))) == sum(sizes)


def test_the_rows_of_a_draw_are_independent_of_each_other_and_of_the_next_draw():
    normals = Normals(stream(), 500_000, torch.float32)
    rows = torch.cat([normals.draw(1.0).clone() for _ in range(2)])
    for series in (rows, rows.square()):
        assert (series.corrcoef() - torch.eye(4)).abs().max() < 0.005


class SmallestIntegers(Stream):
    """Gives every pair the least radius bits, which chance does once in 2**32."""

    def integers(self, count, dtype):
        values = super().integers(count, dtype)
        values[: count // 2] = 0
        return values


@pytest.mark.slow
def test_the_tail_goes_on_beyond_what_32_bits_reach():
    first, second = Normals(SmallestIntegers(bytes(32)), 20_000, torch.float32).draw(1.0).double().view(2, -1)
    # Half a squared radius is exponential, so its excess over any threshold is exponential again.
    excess = (first.square() + second.square()) / 2 - 20 * math.log(2)
    assert distance_from_normal(torch.special.ndtri(-torch.expm1(-excess))) < 1.95
    assert torch.hypot(first, second).max() > 6.7


@pytest.mark.slow
def test_every_element_of_every_tensor_gets_its_own_noise():
    shapes = [(), (0,), (3,), (70_001,), (5, 7), (1,)]
    sums = [torch.full(shape, 8.0, dtype=torch.float64) for shape in shapes]
    sums.append(torch.full((500,), 8 + 8j, dtype=torch.complex128))
    rows = noised_repeatedly(sums, 0.25, 2.0, times=6)
    assert len(rows.unique(dim=0)) == len(rows) and (rows.std(dim=1) > 0).all()
    assert distance_from_normal((rows[:, 0] - 2) / 0.5) < 1.95


@pytest.fixture(params=["stream", "generator"])
def route(request, monkeypatch):
    """Runs the test again with the route that a GPU takes."""
    if request.param == "generator":
        monkeypatch.setattr(
            noise,
            "_add_from_stream",
            lambda flats, scale, deviation, source: add_from_generator(
                flats, scale, deviation, source.generator(torch.device("cpu"))
            ),
        )


@pytest.mark.slow
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, torch.int32), (torch.float64, torch.int64)])
def test_the_last_bit_does_not_show_a_record(dtype, bits):
    """Where noise nearly cancels a gradient, their floating-point sum ends in zeros. Epsilon is 0.93."""

    def seems_present(present, seed):
        model, data = nn.Linear(250_000, 1, bias=False, dtype=dtype), torch.zeros(8, 250_000, dtype=dtype)
        data[0] = present
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        build(model, list(data), lambda m, x: m(x).mean(), optimizer, noise_multiplier=4.0, seed=seed).step()
        smallest = optimizer.state[model.weight]["momentum_buffer"].abs().topk(12, largest=False).values
        return not (smallest.view(bits) & 1).any()

    # At that epsilon no guess is right more than 72% of the time.
    assert sum(seems_present(seed % 2, seed) == seed % 2 for seed in range(20)) <= 14


@pytest.mark.slow
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize(("scale", "grid"), [(1 / 8, 2**-10), (1 / 240, 2**-15)])
def test_every_sum_gives_the_middles_of_the_same_cells(dtype, scale, grid):
    values = torch.randn(50_000, dtype=dtype) * torch.logspace(-12, 3, 50_000)
    scale_and_add_noise([values], scale, 3.0, stream(), on_host=False)
    cells = (torch.view_as_real(values) if values.is_complex() else values).double() / grid - 0.5
    assert torch.equal(cells, cells.round())
    assert (cells % 2).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("total", [0.0, 0.3, -1000.1])
def test_each_cell_has_the_chance_that_a_gaussian_gives_it(dtype, total):
    values = torch.full((2_000_000,), total, dtype=dtype)
    scale_and_add_noise([values], 1.0, 1.0, stream(), on_host=False)
    first = math.floor(256 * (total - 3))
    counts = torch.bincount(((256 * values).floor().long() - first).clamp(-1, 1536) + 1, minlength=1538)
    edges = (first + torch.arange(1537, dtype=torch.float64)) / 256 - total
    expected = len(values) * torch.special.ndtr(edges).diff()
    assert counts.all()
    assert ((counts[1:-1] - expected).square() / expected).sum() < 1536 + 4 * math.sqrt(2 * 1536)


def test_the_shares_of_ranks_add_up_exactly():
    """A rounding error would depend on each share, which has less noise than their sum."""
    shares = [100 * torch.randn(100_000) for _ in range(3)]
    for rank, share in enumerate(shares):
        scale_and_add_noise([share], 1 / 240, 1 / math.sqrt(3), stream(rank), on_host=False)
    assert torch.equal(sum(shares).double(), sum(share.double() for share in shares))


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("deviation", [1e-9, 1e-36, 1e-320])
def test_a_sum_far_above_its_noise_is_kept(dtype, deviation):
    values = torch.tensor([1e6, -3.0, 0.7], dtype=dtype)
    expected = values / 10
    scale_and_add_noise([values], 0.1, deviation, stream(), on_host=False)
    torch.testing.assert_close(values, expected, rtol=2e-7, atol=0)


def test_noise_from_a_devices_generator():
    values = torch.full((200_000,), 8.0)
    add_from_generator([values], 0.25, 0.5, stream().generator(torch.device("cpu")))
    assert distance_from_normal((values - 2) / 0.5) < 1.95


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [False, True])
def test_noise_on_a_gpu(on_host):
    values = torch.full((1_000_000,), 8.0, device="cuda")
    scale_and_add_noise([values], 0.25, 2.0, stream(), on_host=on_host)
    assert float(values.mean()) == pytest.approx(2, abs=0.005)
    assert float(values.std()) == pytest.approx(0.5, rel=0.01)
