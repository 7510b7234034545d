"""Group normalisation."""

from collections.abc import Sequence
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
    mean, rstd, weight, images, channels, area, groups, wanted = rest
    if isinstance(weight, PerSample):
        return NotImplemented
    every = group.size * images
    sides = [group.rows(tensor).contiguous().view(every, channels, area) for tensor in (grad, input)]
    sides += [group.rows(tensor).contiguous().view(every, groups) for tensor in (mean, rstd)]
    of_input, *affine = _as_one_image(op, sides, weight, wanted)

    def by_sample(each: Tensor) -> Tensor:
        if images == 1:
            return each.view(group.size, channels)
        return each.view(group.size, images, channels).sum(1)

    found = [of_input.view(group.size, *input.shape) if wanted[0] else None]
    found += [by_sample(each) if asked else None for each, asked in zip(affine, wanted[1:], strict=True)]
    return tuple(None if each is None else group.fresh(each) for each in found)


def _as_one_image(op: Any, sides: Sequence[Tensor], weight: Tensor | None, wanted: list[bool]) -> Any:
    """As one image that has the channels of all, one kernel gives each image's three gradients."""
    (images, channels, area), groups = sides[0].shape, sides[2].shape[1]
    if images > (most := max(1, _MOST_GROUPS // groups)):
        pieces = zip(*(side.split(most) for side in sides), strict=True)
        results = zip(*(_as_one_image(op, piece, weight, wanted) for piece in pieces), strict=True)
        return [
            torch.cat([each.flatten() for each in parts]) if asked else None
            for parts, asked in zip(results, wanted, strict=True)
        ]
    scale = sides[2].new_ones(images, channels) if weight is None else weight.expand(images, -1).contiguous()
    wide = (side.flatten(0, 1)[None] for side in sides)
    return op(*wide, scale.view(-1), 1, images * channels, area, images * groups, wanted)
