"""Torch's own layers against the one-sample loop. Sizes are chosen to reach Gram and real gradients."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.support.oracle import Net, assert_matches_loop, parameter

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:Using padding="),
    pytest.mark.slow,
]
N = 4
BOTH_WAYS = list(itertools.product([False, True], repeat=2))


def behind_a_weight(layer, shape):
    """Put a parameter before the layer, so that its input gradient is tested too."""
    return Net(lambda m, x: m.layer(x * m.gain), layer=layer, gain=parameter(*shape))


LAYERS = {
    "linear, one row": (lambda: nn.Linear(6, 5), (6,)),
    "linear, Gram": (lambda: nn.Linear(16, 12), (3, 16)),
    "linear, real": (lambda: nn.Linear(3, 4), (2, 5, 3)),
    "conv1d": (lambda: nn.Conv1d(2, 3, 3, stride=2, padding=2, dilation=2), (2, 11)),
    "conv1d, Gram": (lambda: nn.Conv1d(16, 32, 3, stride=2, padding=2, dilation=2), (16, 7)),
    "conv2d": (lambda: nn.Conv2d(2, 3, (3, 2), stride=(1, 2), padding=(1, 0)), (2, 6, 7)),
    "conv2d, Gram": (lambda: nn.Conv2d(16, 40, (3, 2), stride=(1, 2), padding=(1, 0)), (16, 3, 5)),
    "conv2d, many positions": (lambda: nn.Conv2d(2, 3, 3, padding=1), (2, 9, 8)),
    "conv2d, pointwise": (lambda: nn.Conv2d(40, 48, 1, stride=2), (40, 3, 3)),
    "conv2d, same": (lambda: nn.Conv2d(2, 3, 4, padding="same"), (2, 5, 5)),
    "conv2d, groups": (lambda: nn.Conv2d(4, 6, 3, groups=2), (4, 5, 5)),
    "conv2d, depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4, bias=False), (4, 5, 5)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, padding=1), (2, 3, 4, 3)),
    "conv3d, Gram": (lambda: nn.Conv3d(8, 32, 2), (8, 2, 3, 3)),
    "reflect": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 5, 5)),
    "replicate": (lambda: nn.Conv1d(2, 3, 3, padding=2, padding_mode="replicate"), (2, 5)),
    "circular": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), (2, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 3, 3, 2, 1, output_padding=1), (2, 4, 4)),
    "transposed, Gram": (lambda: nn.ConvTranspose2d(32, 8, 3, 2, 1, output_padding=1), (32, 2, 2)),
    "transposed, dilated": (lambda: nn.ConvTranspose1d(32, 12, 3, dilation=3, output_padding=2), (32, 3)),
    "transposed, groups": (lambda: nn.ConvTranspose1d(4, 6, 3, 2, groups=2), (4, 5)),
    "transposed 3d": (lambda: nn.ConvTranspose3d(2, 2, 2, 2), (2, 2, 3, 2)),
    "layer norm": (lambda: nn.LayerNorm((3, 4)), (2, 3, 4)),
    "layer norm, no bias": (lambda: nn.LayerNorm(4, bias=False), (4,)),
    "layer norm, plain": (lambda: nn.LayerNorm(4, elementwise_affine=False), (3, 4)),
    "rms norm": (lambda: nn.RMSNorm(4), (3, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 6), (6, 3, 2)),
    "group norm, flat": (lambda: nn.GroupNorm(2, 6), (6,)),
    "group norm, one channel": (lambda: nn.GroupNorm(1, 1), (1, 5)),
    "group norm, plain": (lambda: nn.GroupNorm(2, 6, affine=False), (6, 3)),
    "instance norm": (lambda: nn.InstanceNorm2d(3, affine=True), (3, 4, 4)),
    "batch norm in eval": (lambda: nn.BatchNorm2d(3).eval(), (3, 4, 4)),
    "batch norm, no statistics": (lambda: nn.BatchNorm2d(3, track_running_stats=False), (3, 4, 4)),
    "local response norm": (lambda: nn.LocalResponseNorm(2), (3, 4, 4)),
    "prelu": (lambda: nn.PReLU(3), (3, 4)),
    "max pool": (lambda: nn.MaxPool2d(2, 1), (2, 4, 4)),
    "max pool 3d": (lambda: nn.MaxPool3d(2), (2, 4, 4, 2)),
    "adaptive pool": (lambda: nn.AdaptiveAvgPool2d(3), (2, 5, 4)),
    "upsample": (lambda: nn.Upsample(scale_factor=2, mode="bicubic"), (2, 3, 3)),
    "pixel shuffle": (lambda: nn.PixelShuffle(2), (4, 2, 2)),
    "unfold": (lambda: nn.Unfold(2), (2, 3, 3)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(6, 5)), (6,)),
    "weight norm, conv": (lambda: parametrizations.weight_norm(nn.Conv1d(8, 12, 3)), (8, 4)),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(6, 5)), (6,)),
    "legacy spectral norm": (lambda: nn.utils.spectral_norm(nn.Conv1d(2, 3, 3)), (2, 6)),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(4, 4)), (4,)),
    "rnn cell": (lambda: nn.RNNCell(3, 4), (3,)),
    "gru cell": (lambda: nn.GRUCell(3, 4), (3,)),
    "lstm cell": (lambda: nn.LSTMCell(3, 4), (3,)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("folded", [1, 2])
def test_layer(name, folded):
    make, shape = LAYERS[name]
    inner = behind_a_weight(make(), shape)
    model = Net(lambda m, x: m.inner(x.flatten(0, 1)), inner=inner)
    assert_matches_loop(model, (torch.randn(N, folded, *shape),))


@pytest.mark.parametrize("name", LAYERS)
def test_layer_in_float32(name):
    """A CPU has other kernels for float32."""
    torch.set_default_dtype(torch.float32)
    make, shape = LAYERS[name]
    assert_matches_loop(behind_a_weight(make(), shape), (torch.randn(N, *shape),), tolerance=2e-4)


@pytest.mark.parametrize("name", ["conv2d", "conv2d, Gram", "group norm", "max pool"])
def test_channels_last(name):
    make, shape = LAYERS[name]
    layer = make().to(memory_format=torch.channels_last)
    model = Net(
        lambda m, x: m.layer((x * m.gain).contiguous(memory_format=torch.channels_last)),
        layer=layer,
        gain=parameter(*shape),
    )
    assert_matches_loop(model, (torch.randn(N, *shape),))


def test_bilinear():
    assert_matches_loop(nn.Bilinear(3, 4, 2), (torch.randn(N, 3), torch.randn(N, 4)))


@pytest.mark.parametrize("vocabulary", [4, 30])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 1}, {"scale_grad_by_freq": True}, {"sparse": True, "padding_idx": -1}]
)
def test_embedding(vocabulary, options):
    assert_matches_loop(nn.Embedding(vocabulary, 3, **options), (torch.randint(4, (N, 2, 3)),))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"include_last_offset": True}])
@pytest.mark.parametrize("with_offsets", [False, True])
def test_embedding_bag(mode, options, with_offsets):
    if torch.__version__ < "2.13" and not with_offsets and "include_last_offset" in options:
        pytest.skip("plain torch 2.6 and 2.9 crash the process on this")
    offsets = torch.tensor([0, 2, 2, 6])
    model = Net(
        lambda m, ids: m.bag(ids.flatten(), offsets) if with_offsets else m.bag(ids),
        bag=nn.EmbeddingBag(20, 3, mode=mode, **options),
    )
    assert_matches_loop(model, (torch.randint(5, (N, 6)),))


def test_sparse_embedding_bag_with_learned_weights():
    model = Net(
        lambda m, ids, scales: m.bag(ids, per_sample_weights=scales * m.gain),
        bag=nn.EmbeddingBag(20, 3, mode="sum", sparse=True),
        gain=parameter(6),
    )
    assert_matches_loop(model, (torch.randint(5, (N, 6)), torch.randn(N, 6)))


RECURRENT = [
    (nn.RNN, {}),
    (nn.RNN, {"nonlinearity": "relu"}),
    (nn.GRU, {}),
    (nn.LSTM, {}),
    (nn.LSTM, {"proj_size": 2}),
]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "options"), RECURRENT)
@pytest.mark.parametrize(("deep", "batch_first"), BOTH_WAYS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 2e-4)])
def test_recurrent(kind, options, deep, batch_first, dtype, tolerance):
    layer = kind(3, 8, 1 + deep, bidirectional=deep, bias=batch_first, batch_first=batch_first, **options)
    model = Net(lambda m, x: m.layer(x if batch_first else x.transpose(0, 1)), layer=layer.to(dtype))
    assert_matches_loop(model, (torch.randn(N, 4, 3, dtype=dtype),), tolerance=tolerance)


def test_lstm_with_a_learned_first_state():
    model = Net(
        lambda m, x: m.lstm(x, (m.h.expand(-1, len(x), -1), m.c.expand(-1, len(x), -1))),
        lstm=nn.LSTM(3, 5, batch_first=True),
        h=parameter(1, 1, 5),
        c=parameter(1, 1, 5),
    )
    assert_matches_loop(model, (torch.randn(N, 4, 3),))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_packed_sequences(kind):
    def run(m, x, lengths):
        packed = pack_padded_sequence(m.first(x), lengths, batch_first=True, enforce_sorted=False)
        output, last = m.layer(packed)
        return pad_packed_sequence(output, batch_first=True, total_length=5)[0], last

    model = Net(run, first=nn.Linear(2, 3), layer=kind(3, 4, bidirectional=True))
    assert_matches_loop(model, (torch.randn(6, 5, 2), torch.tensor([2, 5, 2, 1, 5, 5])))


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"add_bias_kv": True, "add_zero_attn": True}, {"kdim": 8, "vdim": 8}]
)
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(options, need_weights):
    width = options.get("kdim", 6)

    def run(m, query, memory, padding):
        return m.attention(query, memory, memory, key_padding_mask=padding, need_weights=need_weights)

    model = Net(run, attention=nn.MultiheadAttention(6, 2, batch_first=True, **options))
    padding = torch.arange(4) >= torch.randint(1, 5, (N, 1))
    assert_matches_loop(model, (torch.randn(N, 3, 6), torch.randn(N, 4, width), padding))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("norm_first", "training"), BOTH_WAYS)
def test_transformer(norm_first, training):
    def run(m, source, target, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(3)
        return m.net(source, target, tgt_mask=causal, src_key_padding_mask=padding)

    net = nn.Transformer(8, 2, 1, 1, 12, dropout=0.0, batch_first=True, norm_first=norm_first)
    padding = torch.arange(4) >= torch.randint(1, 5, (N, 1))
    model = Net(run, net=net).train(training)
    assert_matches_loop(model, (torch.randn(N, 4, 8), torch.randn(N, 3, 8), padding))
