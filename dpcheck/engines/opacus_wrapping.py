"""Recognises a model that Opacus has already wrapped or hooked, without importing Opacus."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from dpcheck.errors import CannotCheckError
from dpcheck.torch_internals import forward_hooks_of

_MODELLED = {
    "GradSampleModule",
    "GradSampleHooks",
    "GradSampleModuleFastGradientClipping",
    "GradSampleHooksFastGradientClipping",
}


def opacus_class_name(value: object) -> str:
    """Return the name of `value`'s own class if that is one of Opacus's, and otherwise nothing."""
    return type(value).__name__ if type(value).__module__.startswith("opacus.") else ""


@dataclass(frozen=True)
class Wrapping:
    batch_first: bool
    loss_reduction: str
    ghost: bool
    force_functorch: bool
    hooked: list[nn.Module]


def _is_wrapper(value: object) -> bool:
    return any(kind.__name__ == "AbstractGradSampleHooks" for kind in type(value).__mro__)


def unwrapped(model: Any) -> nn.Module:
    """Return the user's own model from inside Opacus's wrapper or `torch.compile`'s."""
    if _is_wrapper(model):
        return unwrapped(model._module)
    return unwrapped(model._orig_mod) if type(model).__name__ == "OptimizedModule" else model


def wrapping_of(model: nn.Module) -> Wrapping | None:
    hooks = [(m, getattr(hook, "__self__", None)) for m in model.modules() for hook in forward_hooks_of(m)]
    hooks = [(module, owner) for module, owner in hooks if _is_wrapper(owner)]
    wrapper: Any = model if _is_wrapper(model) else hooks[0][1] if hooks else None
    if wrapper is None:
        return None
    name = next(kind.__name__ for kind in type(wrapper).__mro__ if kind.__module__.startswith("opacus."))
    if name not in _MODELLED:
        raise CannotCheckError(
            f"the model is wrapped in Opacus's {name}; only hooks and ghost modes are modelled"
        )
    return Wrapping(
        batch_first=wrapper.batch_first,
        loss_reduction=wrapper.loss_reduction,
        ghost=getattr(wrapper, "use_ghost_clipping", False),
        force_functorch=wrapper.force_functorch,
        hooked=[module for module, _ in hooks],
    )


def remove_opacus_hooks(model: nn.Module) -> None:
    for module in model.modules():
        for handle in vars(module).pop("autograd_grad_sample_hooks", ()):
            handle.remove()
        if "ft_compute_sample_grad" in vars(module) or isinstance(vars(module).get("activations"), list):
            vars(module).pop("ft_compute_sample_grad", None)
            if any(hasattr(p, "_forward_counter") for p in module.parameters(recurse=False)):
                vars(module).pop("activations", None)
