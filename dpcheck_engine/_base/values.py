"""Comparing and overwriting a model's tensors, which may be sparse, expanded or hold NaN."""

from __future__ import annotations

import torch
from torch import Tensor


def identical(one: Tensor, other: Tensor) -> bool:
    if one.layout != torch.strided:
        one, other = one.to_sparse_coo().coalesce(), other.to_sparse_coo().coalesce()
        return torch.equal(one.indices(), other.indices()) and identical(one.values(), other.values())
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def overwrite(tensor: Tensor, value: Tensor) -> None:
    if tensor.layout == torch.strided:
        tensor = tensor.detach()
    for axis, stride in enumerate(tensor.stride() if tensor.layout == torch.strided else ()):
        # torch refuses to write along an expanded axis, whose elements are all one.
        if stride == 0 and tensor.shape[axis] > 1:
            tensor, value = tensor.narrow(axis, 0, 1), value.narrow(axis, 0, 1)
    with torch.no_grad():
        tensor.copy_(value)
