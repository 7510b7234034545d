"""The negative log-likelihood, whose mean divides by each sample's own count of targets."""

from typing import Any

import torch
from torch import Tensor

from dpcheck_engine._base.internals import aten
from dpcheck_engine._base.nested import map_tensors
from dpcheck_engine._fast.per_sample import Group, PerSample
from dpcheck_engine._fast.rules.elementwise_loss import MEAN, NONE
from dpcheck_engine._fast.rules.registry import rule


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(group: Group, op: Any, input: Tensor, target: Tensor, weight: Any, *options: int) -> Any:
    reduction, ignored = options
    if input.ndim < 2 or isinstance(weight, PerSample):
        return NotImplemented
    targets = group.folded(target)
    each = op(group.folded(input), targets, weight, NONE, ignored)[0]
    if reduction == NONE:
        return group.unfolded(each), group.fresh(each.new_zeros(group.size))
    each = each.reshape(group.size, target.numel())
    counted = targets != ignored
    shares = counted if weight is None else weight[targets.long() * counted] * counted
    wide = torch.promote_types(each.dtype, torch.float32)
    total, loss = shares.reshape(each.shape).sum(1, dtype=wide), each.sum(1, dtype=wide)
    loss = loss / total if reduction == MEAN else loss
    return group.fresh(loss.to(each.dtype)), group.fresh(total.to(each.dtype))


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(group: Group, op: Any, grad: Tensor, input: Tensor, target: Tensor, *rest: Any) -> Any:
    weight, reduction, ignored, total = rest
    if input.ndim < 2 or isinstance(weight, PerSample):
        return NotImplemented
    each = group.rows(grad)
    if reduction != NONE:
        each = each / group.rows(total) if reduction == MEAN else each
        each = each.reshape(-1, *[1] * target.ndim).expand(-1, *target.shape)
    # Copies, since the result is computed later. Of the input, only the shape is read.
    each, targets, weight = map_tensors(Tensor.clone, (each, group.rows(target), weight))
    unused, shape = each.new_zeros(()), input.shape

    def compute(samples: slice) -> Tensor:
        own = each[samples]
        rows = own.new_empty(len(own), *shape)
        folded, labels = rows.flatten(0, 1), targets[samples].flatten(0, 1)
        options = weight, NONE, ignored, unused
        op.overloadpacket.grad_input(own.flatten(0, 1), folded, labels, *options, grad_input=folded)
        return rows

    return group.lazily(compute, input)
