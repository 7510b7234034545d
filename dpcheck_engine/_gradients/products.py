"""Large matrix products, by the faster of torch's two CPU libraries."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from dpcheck_engine import _torch
from dpcheck_engine._gradients.memory import Blocks

# Below this many multiplications, preparing a kernel for a new shape costs more than it saves.
_LARGE = 1 << 22
# A product that is added to a matrix is made in strips of this many values.
_STRIP = 1 << 20


@functools.cache
def mkl_wastes_vectors() -> bool:
    """On AMD's processors MKL leaves AVX-512 unused, and oneDNN is about twice as fast."""
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    )


def suits_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        mkl_wastes_vectors()
        and a.is_cpu
        and a.dtype is b.dtype is torch.float32
        and a.layout is b.layout is torch.strided
        and a.numel() * b.shape[1] >= _LARGE
        and _torch.onednn_is_exact()
    )


def product(a: Tensor, b: Tensor, bias: Tensor | None = None, blocks: Blocks | None = None) -> Tensor:
    """Return `a @ b + bias`, for matrices and a vector."""
    if not suits_onednn(a, b) or (bias is not None and (bias.shape, bias.dtype) != (b.shape[1:], b.dtype)):
        out = blocks.empty((a.shape[0], b.shape[1]), a) if blocks and b.layout is torch.strided else None
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return _torch.onednn_linear(a, weight, None if bias is None else bias.contiguous())


def add_product(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool) -> None:
    if not suits_onednn(a, b):
        total.addmm_(a, b, beta=0 if overwrite else 1)
        return
    rows = max(1, _STRIP // max(b.shape))
    for target, strip in zip(total.split(rows), a.split(rows), strict=True):
        (target.copy_ if overwrite else target.add_)(product(strip, b))
