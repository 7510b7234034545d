"""The negative log-likelihood, without the extra passes over the logits that torch's rule makes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dpcheck_engine._gradients.per_sample import Group, PerSample
from dpcheck_engine._gradients.rules.registry import rule
from dpcheck_engine._torch import aten

_NONE, _MEAN = 0, 1


@rule(aten.nll_loss_forward.default)
def nll_loss(group: Group, op: Any, input: Tensor, target: Tensor, weight: Any, *options: int) -> Any:
    reduction, ignored = options
    if input.ndim != 2 or isinstance(weight, PerSample):
        return NotImplemented
    targets = group.folded(target)
    each = op(group.folded(input), targets, weight, _NONE, ignored)[0].view(group.size, len(input))
    if reduction == _NONE:
        return group.fresh(each), group.fresh(each.new_zeros(group.size))
    counted = targets != ignored
    shares = counted if weight is None else weight[targets.long() * counted] * counted
    wide = torch.promote_types(each.dtype, torch.float32)
    total, loss = shares.view(each.shape).sum(1, dtype=wide), each.sum(1, dtype=wide)
    loss = loss / total if reduction == _MEAN else loss
    return group.fresh(loss.to(each.dtype)), group.fresh(total.to(each.dtype))


@rule(aten.nll_loss_backward.default)
def nll_loss_backward(group: Group, op: Any, grad: Tensor, input: Tensor, target: Tensor, *rest: Any) -> Any:
    weight, reduction, ignored, total = rest
    if input.ndim != 2 or isinstance(weight, PerSample):
        return NotImplemented
    each = group.rows(grad)
    if reduction != _NONE:
        each = each / group.rows(total) if reduction == _MEAN else each
        each = each.reshape(group.size, 1).expand(-1, len(input))
    unused = each.new_zeros(())
    found = op(each.flatten(), group.folded(input), group.folded(target), weight, _NONE, ignored, unused)
    return group.unfolded(found)
