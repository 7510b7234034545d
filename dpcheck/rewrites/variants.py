"""Changes what a module does by changing its class.

The module stays the same object, so its parameters, hooks, other names and any closure over it follow.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, cast

from torch import nn
from torch.overrides import TorchFunctionMode

from dpcheck.rewrites.edits import Advice


class Variant(nn.Module):
    """A behaviour that is put in front of a module's own class.

    Pickles name each subclass, and `blank`, so none of them may move or be renamed.
    """

    _made_from: ClassVar[tuple[type[Variant], type[nn.Module]]]

    @classmethod
    def bases_for(cls, original: type[nn.Module]) -> tuple[type, ...]:
        return cls, original

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return blank, self._made_from, self.__getstate__()


def become(module: nn.Module, variant: type[Variant]) -> None:
    module.__class__ = _class_of(cast(type, variant), cast(type, type(module)))


def blank(variant: type, original: type) -> nn.Module:
    return object.__new__(_class_of(variant, original))


@functools.cache
def _class_of(variant: Any, original: Any) -> type[nn.Module]:
    # torch.fx and the checker tell whose code a module is from `__module__`.
    members = {"_made_from": (variant, original), "__module__": original.__module__}
    name = original.__name__ + variant.__name__
    return types.new_class(name, variant.bases_for(original), exec_body=lambda body: body.update(members))


def bypasses_its_class(module: nn.Module) -> Advice | None:
    if "forward" in vars(module):
        return Advice("this layer's `forward` was replaced on the instance: call dpcheck.fix before that")
    return None


class Redirect(TorchFunctionMode):
    """Runs other functions in place of some of torch's, which reaches into a subclass's own `forward`."""

    def __init__(self, substitutes: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._substitutes.get(func, func)(*args, **(kwargs or {}))
