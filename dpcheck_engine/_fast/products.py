"""Large matrix products, by the faster of torch's two CPU libraries."""

import functools
import timeit

import torch
from torch import Tensor

from dpcheck_engine._base import fast_internals

# Below this many multiplications, preparing a kernel for a new shape costs more than it saves.
_LARGE = 1 << 22
# A product that is added to a matrix is made in strips of this many values.
_STRIP = 1 << 20
# For so many rows, as in a pass on one short record, oneDNN beats the kernels that MKL takes on AMD's.
# Fewer mostly come from a check's batches, which do not repay the memory that loading oneDNN takes.
_FEW_ROWS = range(8, 65)
_TIMED, _ROUNDS, _CLEAR_GAIN = 384, 7, 1.4


@functools.cache
def _mkl_on_amd() -> bool:
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        # Older versions of torch do not name the processor.
        and hasattr(torch.cpu, "get_capabilities")
        and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    )


@functools.cache
def mkl_wastes_vectors() -> bool:
    """On AMD's processors MKL leaves AVX-512 unused, and oneDNN is about twice as fast.

    That is measured, since MKL can be made to use it. oneDNN then gains nothing, and needs more copies.
    """
    if not (_mkl_on_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    square, threads = torch.ones(_TIMED, _TIMED, dtype=torch.float32, device="cpu"), torch.get_num_threads()
    calls = (lambda: torch.mm(square, square.T), lambda: fast_internals.onednn_linear(square, square, None))
    # One thread, since others' waiting would drown the difference.
    torch.set_num_threads(1)
    try:
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(_ROUNDS)]
    finally:
        torch.set_num_threads(threads)
    mkl, onednn = map(min, zip(*rounds, strict=True))
    return mkl > _CLEAR_GAIN * onednn


def suits_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        (mkl_wastes_vectors() or (a.shape[0] in _FEW_ROWS and _mkl_on_amd()))
        and a.is_cpu
        and a.dtype is b.dtype is torch.float32
        and a.layout is b.layout is torch.strided
        and a.numel() * b.shape[1] >= _LARGE
        and fast_internals.onednn_is_exact()
    )


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `a @ b + bias`, for matrices and a vector."""
    if not suits_onednn(a, b) or (bias is not None and (bias.shape, bias.dtype) != (b.shape[1:], b.dtype)):
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return fast_internals.onednn_linear(a, weight, None if bias is None else bias.contiguous())


def add_product(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool) -> None:
    if not (mkl_wastes_vectors() and suits_onednn(a, b)):
        total.addmm_(a, b, beta=0 if overwrite else 1)
        return
    rows = max(1, _STRIP // max(b.shape))
    for target, strip in zip(total.split(rows), a.split(rows), strict=True):
        (target.copy_ if overwrite else target.add_)(product(strip, b))


def grams(rows: Tensor) -> Tensor:
    """Return `rows @ rows.mT`. For long rows, a CPU's batched kernel is slower than one call for each."""
    count, positions, length = rows.shape
    if not rows.is_cpu or positions**2 * length < _LARGE:
        return rows @ rows.mT
    found = rows.new_empty(count, positions, positions)
    for own, target in zip(rows, found, strict=True):
        torch.mm(own, own.T, out=target)
    return found
