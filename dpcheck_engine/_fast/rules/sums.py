"""Sums over some axes, which every bias's gradient is."""

from typing import Any

from torch import Tensor

from dpcheck_engine._base.internals import aten
from dpcheck_engine._fast.per_sample import Group
from dpcheck_engine._fast.rules.registry import rule


@rule(aten.sum.dim_IntList)
def sum_over(group: Group, op: Any, input: Tensor, dims: Any, keepdim: bool = False, **options: Any) -> Any:
    rank = input.ndim
    if not dims or not all(-rank <= dim < rank for dim in dims):
        return NotImplemented
    rows, axes = group.rows(input), [dim % rank + 1 for dim in dims]
    return group.fresh(rows.sum(axes, keepdim, **options))
