"""Group normalisation."""

from typing import Any

import torch
from torch import Tensor

from dpcheck_engine._base.internals import aten
from dpcheck_engine._fast.per_sample import Group, PerSample
from dpcheck_engine._fast.rules.registry import rule

# CUDA's backward kernel lays an image's groups along an axis of its grid that has this many blocks.
_MOST_GROUPS = 65_535


@rule(aten.native_group_norm.default)
def group_norm(group: Group, op: Any, input: Tensor, weight: Any, bias: Any, images: int, *rest: Any) -> Any:
    if isinstance(weight, PerSample) or isinstance(bias, PerSample):
        return NotImplemented
    found = op(group.folded(input).contiguous(), weight, bias, group.size * images, *rest)
    return tuple(map(group.unfolded, found))


@rule(aten.native_group_norm_backward.default)
def group_norm_backward(group: Group, op: Any, grad: Tensor, input: Tensor, *rest: Any) -> Any:
    """As one image that has every sample's channels, one kernel gives all three gradients."""
    mean, rstd, weight, images, channels, area, groups, wanted = rest
    if isinstance(weight, PerSample):
        return NotImplemented
    every = group.size * images
    sides = [group.rows(tensor).contiguous().view(every, channels, area) for tensor in (grad, input)]
    sides += [group.rows(tensor).contiguous().view(every, groups) for tensor in (mean, rstd)]
    pieces = []
    for piece in zip(*(side.split(max(1, _MOST_GROUPS // groups)) for side in sides), strict=True):
        copies, wide = len(piece[0]), [side.flatten(0, 1)[None] for side in piece]
        scale = wide[2].new_ones(copies * channels) if weight is None else weight.repeat(copies)
        pieces.append(op(*wide, scale, 1, copies * channels, area, copies * groups, wanted))
    of_input, *affine = (
        torch.cat([each.flatten() for each in parts]) if asked and len(parts) > 1 else parts[0]
        for parts, asked in zip(zip(*pieces, strict=True), wanted, strict=True)
    )
    found = [of_input.view(group.size, *input.shape) if wanted[0] else None]
    for each, asked in zip(affine, wanted[1:], strict=True):
        found.append(each.view(group.size, images, channels).sum(1) if asked else None)
    return tuple(None if each is None else group.fresh(each) for each in found)
