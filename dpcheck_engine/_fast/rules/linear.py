"""Matrix products: linear layers, and their weight gradients."""

from typing import Any

import torch
from torch import Tensor

from dpcheck_engine._base.internals import aten
from dpcheck_engine._fast.parts import Outer, worth_deferring
from dpcheck_engine._fast.per_sample import Group, PerSample
from dpcheck_engine._fast.products import product
from dpcheck_engine._fast.rules.registry import rule


@rule(aten.mm.default)
def mm(group: Group, op: Any, a: Tensor, b: Tensor) -> Any:
    if a.layout != torch.strided:
        return NotImplemented
    if not isinstance(b, PerSample):
        return group.unfolded(product(group.folded(a), b))
    return sum_of_outer_products(group, group.rows(a).mT, b.rows)


def sum_of_outer_products(group: Group, left: Tensor, right: Tensor) -> PerSample:
    """A weight's gradient is this, of the output's gradient and the input, over the positions."""
    part = Outer(left, right)
    if group.defers and left.is_floating_point() and worth_deferring(*part.sizes):
        group.borrow(left, right)
        return group.defer([part], part.sizes[1:], left)
    return group.fresh(torch.bmm(left.mT, right))


@rule(aten.addmm.default)
def addmm(group: Group, op: Any, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Any:
    if isinstance(bias, PerSample) or isinstance(b, PerSample) or bias.ndim > 1:
        return NotImplemented
    rows = group.folded(a)
    return group.unfolded(op(bias, rows, b, **scales) if scales else product(rows, b, bias))
