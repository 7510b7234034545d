"""Copies of the script's models, free of Opacus, on which checks can run in the middle of a step."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dpcheck.engines.opacus_wrapping import remove_opacus_hooks
from dpcheck.tracing import births
from dpcheck.watching import internals


class Twins:
    """The private models are copied as one, and any other module when it is first asked for."""

    def __init__(self, roots: Sequence[nn.Module], wrappers: Sequence[Any]) -> None:
        # The hooks that hold a wrapper are removed from the copy, so it need not be copied.
        self._memo: dict[int, Any] = {id(wrapper): wrapper for wrapper in wrappers}
        self._wrappers = wrappers
        twins = [self._copy(root) for root in roots]
        self.model = twins[0] if len(twins) == 1 else nn.ModuleList(twins)
        self._private = {id(part) for root in roots for part in (*root.modules(), *root.parameters())}

    def _copy(self, root: nn.Module) -> nn.Module:
        for module in root.modules():
            for value in vars(module).values():
                if isinstance(value, Tensor) and not value.is_leaf:
                    self._memo[id(value)] = value.detach().clone()
            if isinstance(kept := vars(module).get("activations"), list) and _is_hooked(module):
                self._memo[id(kept)] = []
        twin = copy.deepcopy(root, self._memo)
        for module in root.modules():
            other = self._memo[id(module)]
            internals.remove_hooks_of(self._wrappers, other)
            if _is_hooked(module):
                vars(other).pop("activations", None)
                vars(other).pop("max_batch_len", None)
            births._births[id(other)] = births.birth_of(module)
            weakref.finalize(other, births._births.pop, id(other), None)
        remove_opacus_hooks(twin)
        return twin

    def is_private(self, part: object) -> bool:
        return id(part) in self._private

    def of(self, part: Any) -> Any:
        """Return the copy of a private module or parameter, or a frozen copy of any other module."""
        if id(part) not in self._memo:
            own = set(map(id, self.model.parameters()))
            for parameter in self._copy(part).parameters():
                if id(parameter) not in own:
                    parameter.requires_grad_(False)
        return self._memo[id(part)]


def _is_hooked(module: nn.Module) -> bool:
    return any(hasattr(parameter, "_forward_counter") for parameter in module.parameters(recurse=False))
