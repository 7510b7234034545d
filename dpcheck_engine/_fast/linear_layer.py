"""A linear layer's product as one node of autograd's graph.

Taken apart, the layer is up to thirteen ops, most of them views, and each pays for a trip through Python.
Those ops remain the definition, and take every call but the usual one. The node has the inputs of the `addmm`
that it stands for, and the same views around it where a hook or a write could tell.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpcheck_engine._base import fast_internals, internals
from dpcheck_engine._base.internals import aten
from dpcheck_engine._fast.batching import Batching
from dpcheck_engine._fast.parts import Dense
from dpcheck_engine._fast.per_sample import Group, PerSample, summary
from dpcheck_engine._fast.products import product
from dpcheck_engine._fast.rules import run_op
from dpcheck_engine._fast.rules.linear import sum_of_outer_products

_OfOperands = tuple[Tensor | None, Tensor | None, Tensor | None]


def linear(batching: Batching, *args: Any, **kwargs: Any) -> Tensor:
    if not kwargs and len(args) in (2, 3):
        input, weight, bias = args[0], args[1], args[2] if args[2:] else None
        if _is_usual(batching, input, weight, bias) and fast_internals.saves_plainly():
            return _as_one_node(batching, input, weight, bias)
    return F.linear(*args, **kwargs)


def _as_one_node(batching: Batching, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with internals.no_dispatch_modes():
        matrix = weight.t()
    output: Tensor = fast_internals.apply_function(_Product, bias, input, matrix, batching)
    if input.ndim == 2:
        return output
    view = aten._unsafe_view.default if bias is None else Tensor.view
    return view(output, (*input.shape[:-1], len(weight)))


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


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor | None, input: PerSample, matrix: Tensor, batching: Batching) -> Any:
        _, of_input, of_matrix, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if of_matrix else None, matrix if of_input else None)
        ctx.set_materialize_grads(False)
        ctx.batching, ctx.shape, ctx.has_leaf_bias = batching, input.shape, bias is not None and bias.is_leaf
        with _on_rows(batching.group):
            return batching.group.unfolded(product(input.rows.flatten(0, -2), matrix, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        input, matrix = ctx.saved_tensors
        batching, group = ctx.batching, ctx.batching.group
        of_input, of_matrix = (fast_internals.is_asked_for(edge) for edge in ctx.next_functions[-2:])
        operands = grad, input if of_matrix else None, matrix if of_input else None
        if not (group.defers and _is_own(batching, grad)) or (of_input and batching.level(matrix)):
            return *_by_ops(ctx, *operands), None
        with _on_rows(group):
            return *_together(ctx, *operands), None


def _together(ctx: Any, grad: Any, input: Any, matrix: Tensor | None) -> _OfOperands:
    group, rows = ctx.batching.group, grad.rows
    of_bias = of_input = of_matrix = None
    if input is not None:
        of_weight = sum_of_outer_products(group, rows, input.rows.view(group.size, -1, ctx.shape[-1]))
        of_matrix = run_op(group, aten.t.default, (of_weight,), {})
    if matrix is not None:
        of_input = group.fresh(product(rows.flatten(0, 1), matrix.T).view(group.size, *ctx.shape))
    if ctx.needs_input_grad[0]:
        # With one row a sample there is nothing to add, and the weight's gradient may hold that row anyway.
        is_held = rows.shape[1] == 1 and ctx.has_leaf_bias and rows.untyped_storage() in group.borrowed
        of_bias = (
            group.defer([Dense(rows[:, 0])], rows.shape[2:], rows) if is_held else group.fresh(rows.sum(1))
        )
    return of_bias, of_input, of_matrix


def _by_ops(ctx: Any, grad: Tensor, input: Tensor | None, matrix: Tensor | None) -> _OfOperands:
    """For all but the engine's own backward pass through values that differ between samples."""
    return (
        grad.sum(0) if ctx.needs_input_grad[0] else None,
        None if matrix is None else grad.mm(matrix.t()).view(ctx.shape),
        None if input is None else grad.t().mm(input.view(-1, ctx.shape[-1])).t(),
    )


@contextlib.contextmanager
def _on_rows(group: Group) -> Iterator[None]:
    try:
        with internals.no_function_modes(), fast_internals.below_autograd():
            yield
    except Exception as error:
        group.halve(f"a linear layer raises {summary(error)}")
