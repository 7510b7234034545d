"""The boundary with the optimizer: it is given noised gradients, and nothing else."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if not hasattr(optimizer, "param_groups") or not hasattr(optimizer, "step"):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    kind = type(optimizer).__name__
    if hasattr(optimizer, "original_optimizer"):
        raise TypeError(f"optimizer is a {kind}, which clips and noises too: pass its `original_optimizer`")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is inspect.Parameter.empty
    if needs_closure or isinstance(optimizer, torch.optim.SparseAdam):
        raise TypeError(f"{kind} cannot step from one dense gradient, which is all that a private step gives")


def check_scheduler(scheduler: Any, optimizer: torch.optim.Optimizer) -> None:
    """Raise now for what would otherwise fail only after a step has been spent."""
    if not callable(getattr(scheduler, "step", None)):
        raise TypeError(f"scheduler must have a step() method, which {scheduler!r} has not")
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError as error:
        raise TypeError(
            f"scheduler={type(scheduler).__name__} cannot step on its own ({error}). Call it between calls "
            "of fit() or step(), with nothing that comes from the private records."
        ) from None
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("scheduler is for another optimizer than the one that this run steps")


def held_by(optimizer: torch.optim.Optimizer, trainable: Mapping[str, Tensor]) -> list[Tensor]:
    """Return the optimizer's tensors, once it is sure that its trainable ones are the model's."""
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    known = {id(parameter) for parameter in held if parameter.requires_grad}
    if missing := [f"`{name}`" for name, parameter in trainable.items() if id(parameter) not in known]:
        raise ValueError(
            f"{', '.join(missing)} {'is' if len(missing) == 1 else 'are'} trainable but not in the "
            "optimizer. Call optimizer.add_param_group, or freeze with requires_grad_(False)."
        )
    if len(known) > len(trainable):
        strangers = known - set(map(id, trainable.values()))
        shapes = [list(parameter.shape) for parameter in held if id(parameter) in strangers]
        raise ValueError(
            f"the optimizer holds trainable tensors that the model does not, of shapes {shapes}. "
            "They would get no private gradient: make them parameters of the model."
        )
    return held


def as_gradient(noised: Tensor, parameter: Tensor) -> Tensor:
    """Round to the parameter's dtype only now, and match its layout, as fused optimizers need."""
    if parameter.is_contiguous():
        return noised.to(parameter.dtype)
    return torch.empty_like(parameter).copy_(noised)
