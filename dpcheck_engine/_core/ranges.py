"""Checks that synthetic values are valid for an op before it runs.

A template may hold an index that the model has no row for, or a chance below zero. A CPU raises, and the
next template is tried. An accelerator asserts on the device, which ends the whole process's use of it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dpcheck_engine._base.internals import aten

_ALONG_DIM = {
    *(aten.gather, aten.index_select, aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_),
    *(aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_),
    *(aten.scatter_reduce, aten.scatter_reduce_, aten.index_reduce, aten.index_reduce_),
}


def check_ranges(kind: Any, args: Any) -> None:
    if kind in (aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only):
        _require(kind, args[1], 0, len(args[0]) - 1)
    elif kind in _ALONG_DIM and args[0].ndim:
        _require(kind, args[2], 0, args[0].shape[args[1]] - 1)
    elif kind in (aten.nll_loss_forward, aten.nll_loss2d_forward):
        classes = args[0].shape[min(1, args[0].ndim - 1)]
        _require(kind, args[1][args[1] != args[4]], 0, classes - 1)
    elif kind in (aten.index_fill, aten.index_fill_) and args[0].ndim:
        _require(kind, args[2], -args[0].shape[args[1]], args[0].shape[args[1]] - 1)
    elif kind in (aten.take, aten.put, aten.put_):
        _require(kind, args[1], -args[0].numel(), args[0].numel() - 1)
    elif kind is aten.multi_margin_loss and args[0].ndim:
        _require(kind, args[1], 0, args[0].shape[-1] - 1)
    elif kind in (aten.bernoulli, aten.bernoulli_):
        chance = args[1] if args[1:] else args[0] if kind is aten.bernoulli else None
        if isinstance(chance, Tensor):
            _require(kind, chance, 0, 1)
    elif kind is aten.poisson or (kind is aten.repeat_interleave and len(args) == 1):
        _require(kind, args[0], 0, math.inf)
    elif kind is aten.multinomial:
        _require(kind, args[0], 0, torch.finfo(args[0].dtype).max)
        _require(kind, args[0].any(-1), 1, 1)
    elif kind is aten.normal and args[1:] and isinstance(args[1], Tensor):
        _require(kind, args[1], 0, math.inf)
    elif kind is aten._assert_async:
        _require(kind, args[0].bool(), 1, 1)
    elif kind is aten.binary_cross_entropy:
        _require(kind, args[0], 0, 1)
        _require(kind, args[1], 0, 1)
    elif kind in (aten.index, aten.index_put, aten.index_put_):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                _require(kind, index, -args[0].shape[dim], args[0].shape[dim] - 1)
            dim += index.ndim if is_mask else 1


def _require(kind: Any, values: Tensor, low: float, high: float) -> None:
    if not ((values >= low) & (values <= high)).all():
        raise IndexError(f"{kind} takes values from {low} to {high}")
