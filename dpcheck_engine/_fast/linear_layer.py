"""A linear layer as one node of autograd's graph.

Taken apart, it is up to thirteen ops, most of them views, and each pays for a trip through Python. Those ops
remain the definition: any call that is at all unusual is left to them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpcheck_engine._base import fast_internals, internals
from dpcheck_engine._fast.batching import Batching
from dpcheck_engine._fast.parts import Dense
from dpcheck_engine._fast.per_sample import Group, PerSample, summary
from dpcheck_engine._fast.products import product
from dpcheck_engine._fast.rules.linear import sum_of_outer_products

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def linear(batching: Batching, *args: Any, **kwargs: Any) -> Tensor:
    if not kwargs and len(args) in (2, 3):
        input, weight, bias = (*args, None)[:3]
        if _is_usual(batching, input, weight, bias) and fast_internals.saves_plainly():
            return fast_internals.apply_function(_Linear, input, weight, bias, batching)
    return F.linear(*args, **kwargs)


def _is_usual(batching: Batching, input: Any, weight: Any, bias: Any) -> bool:
    return (
        _is_own(batching, input)
        and input.ndim > 1
        and input.is_floating_point()
        and input.is_contiguous()
        and _is_shared(batching, weight, input)
        and weight.is_contiguous()
        and weight.shape[1:] == input.shape[-1:]
        and (bias is None or (_is_shared(batching, bias, input) and bias.shape == weight.shape[:1]))
        and input.numel() * weight.numel() > 0
    )


def _is_own(batching: Batching, tensor: Any) -> bool:
    """Tell whether it is this pass's, and its ops would come straight here."""
    is_own = isinstance(tensor, PerSample) and tensor.group is batching.group
    return is_own and fast_internals.dispatches_straight_to(batching)


def _is_shared(batching: Batching, tensor: Any, like: Tensor) -> bool:
    return (
        type(tensor) in (nn.Parameter, Tensor)
        and (tensor.layout, tensor.dtype, tensor.device) == (torch.strided, like.dtype, like.device)
        and not (tensor.is_nested or batching.level(tensor))
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: PerSample, weight: Tensor, bias: Tensor | None, batching: Batching) -> Any:
        of_input, of_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(input if of_weight else None, weight if of_input else None)
        ctx.set_materialize_grads(False)
        ctx.batching, ctx.has_leaf_bias = batching, bias is not None and bias.is_leaf
        with _on_rows(batching.group):
            return _times(batching.group, input.rows, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        input, weight = ctx.saved_tensors
        batching, group = ctx.batching, ctx.batching.group
        if not (group.defers and _is_own(batching, grad) and (weight is None or not batching.level(weight))):
            return *_by_ops(grad, input, weight, fast_internals.gradients_asked_of(ctx)), None
        with _on_rows(group):
            return *_together(group, grad, input, weight, ctx), None


def _together(group: Group, grad: Any, input: Any, weight: Any, ctx: Any) -> Gradients:
    of_input, of_weight, of_bias, _ = ctx.needs_input_grad
    rows = grad.rows.reshape(group.size, -1, grad.shape[-1])
    found: list[Any] = [None, None, None]
    if of_weight:
        found[1] = sum_of_outer_products(group, rows, input.rows.view(group.size, -1, input.shape[-1]))
    if of_input:
        found[0] = _times(group, rows.view(grad.rows.shape), weight)
    if of_bias and rows.shape[1] == 1 and ctx.has_leaf_bias and rows.untyped_storage() in group.borrowed:
        # With one row a sample there is nothing to add, and the weight's gradient holds that row anyway.
        found[2] = group.defer([Dense(rows[:, 0])], rows.shape[2:], rows)
    elif of_bias:
        found[2] = group.fresh(rows.sum(1))
    return found[0], found[1], found[2]


def _by_ops(grad: Tensor, input: Any, weight: Any, asked: list[bool]) -> Gradients:
    """For a gradient that all samples share, or a backward pass that the loss makes itself."""
    rows = grad.reshape(-1, grad.shape[-1])
    return (
        rows.mm(weight).view(*grad.shape[:-1], -1) if asked[0] else None,
        rows.t().mm(input.view(-1, input.shape[-1])) if asked[1] else None,
        rows.sum(0) if asked[2] else None,
    )


def _times(group: Group, rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> PerSample:
    return group.fresh(product(rows.flatten(0, -2), matrix, bias).view(*rows.shape[:-1], -1))


@contextlib.contextmanager
def _on_rows(group: Group) -> Iterator[None]:
    try:
        with internals.no_function_modes(), fast_internals.below_autograd():
            yield
    except Exception as error:
        group.halve(f"a linear layer raises {summary(error)}")
