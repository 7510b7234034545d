"""A sparse kernel that cannot run below autograd."""

from __future__ import annotations

from typing import Any, NoReturn

from dpcheck_engine._gradients.per_sample import Group
from dpcheck_engine._gradients.rules.registry import rule
from dpcheck_engine._torch import aten


@rule(aten._sparse_mm_reduce_impl.default)
def sparse_reduce(group: Group, op: Any, *args: Any) -> NoReturn:
    """It saves its indices only where an input requires a gradient, and its backward crashes without them."""
    group.stop(f"{op} has no per-sample form")
