"""oneDNN's products, which are chosen on some processors only, against torch's default ones."""

import pytest
import torch

from dpcheck_engine._fast import products

LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.T.contiguous().T,
    "sliced": lambda t: torch.cat([t, t], 1)[:, 1 : 1 + t.shape[1]],
    "expanded": lambda t: t[:1].expand_as(t),
}


@pytest.fixture(autouse=True)
def always_onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(products, "mkl_wastes_vectors", lambda: True)
    monkeypatch.setattr(products, "_LARGE", 1)
    monkeypatch.setattr(products, "_STRIP", 200)
    torch.manual_seed(0)


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("sizes", [(33, 17, 9), (1, 5, 7), (6, 1, 4), (6, 5, 1)])
def test_every_layout(left, right, sizes):
    rows, inner, columns = sizes
    a, b = LAYOUTS[left](torch.randn(rows, inner)), LAYOUTS[right](torch.randn(inner, columns))
    bias, total = torch.randn(2 * columns)[::2], torch.full((rows, columns), torch.nan)
    assert products.suits_onednn(a, b)
    torch.testing.assert_close(products.product(a, b, bias), a @ b + bias)
    products.add_product(total, a, b, overwrite=True)
    products.add_product(total, a, b, overwrite=False)
    torch.testing.assert_close(total, 2 * a @ b)


def test_a_row_that_is_not_finite_stays_by_itself():
    a, b = torch.randn(40, 30), torch.randn(30, 20)
    a[7] = torch.nan
    assert products.product(a, b).isnan().any(1).nonzero().tolist() == [[7]]


def test_reduced_precision_for_all_backends_is_not_used():
    torch.set_float32_matmul_precision("medium")
    try:
        assert not products.suits_onednn(torch.ones(4, 4), torch.ones(4, 4))
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="oneDNN has no setting of its own")
def test_reduced_precision_is_not_used():
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert not products.suits_onednn(torch.ones(4, 4), torch.ones(4, 4))
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("on_amd", [False, True])
def test_without_wide_vectors_only_few_rows_on_amd_suit_onednn(on_amd, monkeypatch):
    monkeypatch.setattr(products, "mkl_wastes_vectors", lambda: False)
    monkeypatch.setattr(products, "_mkl_on_amd", lambda: on_amd)
    assert products.suits_onednn(torch.ones(64, 4), torch.ones(4, 4)) == on_amd
    assert not products.suits_onednn(torch.ones(65, 4), torch.ones(4, 4))
    assert not products.suits_onednn(torch.ones(5, 4), torch.ones(4, 4))
