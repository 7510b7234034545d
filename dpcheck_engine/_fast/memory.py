"""Memory for large results on the host, which is reused from op to op and from step to step.

The C library maps new pages for every large tensor, and the first write to each is a fault. For a language
model's scores, that takes a tenth of the step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dpcheck_engine._base import internals

# Below this many bytes, the C library reuses memory by itself.
_LARGE = 1 << 25
# The scores and their logarithms, and later the gradients of both. More would raise the peak.
_KEPT = 2


class Blocks:
    """The few largest blocks of memory that were asked for, each lent to one tensor at a time."""

    def __init__(self) -> None:
        self._blocks: list[torch.UntypedStorage] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Blocks, ()  # They hold what is left of the last samples.

    def empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Return what `like.new_empty(shape)` does, in a storage of exactly that size."""
        size = math.prod(shape) * like.itemsize
        if size < _LARGE or not like.is_cpu:
            return like.new_empty(shape)
        # A drawn batch's size varies from step to step, so a somewhat larger block will do.
        fitting = (block for block in self._blocks if size <= block.nbytes() < 2 * size)
        block = next(filter(internals.is_unused, fitting), None)
        if block is None:
            if len(self._blocks) == _KEPT:
                if self._blocks[0].nbytes() >= size:
                    return like.new_empty(shape)
                del self._blocks[0]
            block = torch.UntypedStorage(size, device="cpu")
            self._blocks = sorted([*self._blocks, block], key=torch.UntypedStorage.nbytes)
        return like.new_empty(0).set_(block[:size]).view(shape)
