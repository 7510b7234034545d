"""Gradients of the parameters, without leaving anything in `.grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from dpcheck_engine import _torch


def checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss_fn must return a tensor, not {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            "loss_fn must return one floating-point number for a batch of one sample, "
            f"not shape {tuple(loss.shape)} of {loss.dtype}"
        )
    return loss


@contextlib.contextmanager
def grads_set_aside(tensors: Iterable[Tensor]) -> Iterator[None]:
    saved = [(tensor, tensor.grad) for tensor in tensors]
    for tensor, _ in saved:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, grad in saved:
            tensor.grad = grad


def gradients(
    seeded: Sequence[tuple[Tensor, Tensor]], parameters: Mapping[str, Tensor], *, keep_graph: bool = False
) -> dict[str, Tensor]:
    """Pull each output's seed back to the parameters. Those that no gradient reaches are left out."""
    seeded = [(output, seed) for output, seed in seeded if output.requires_grad]
    names = [name for name, parameter in parameters.items() if parameter.requires_grad]
    if not seeded or not names:
        return {}
    outputs, seeds = zip(*seeded, strict=True)
    inputs = [parameters[name] for name in names]
    reentrant, leaves = _survey(outputs)
    # A reentrant checkpoint hides its parameters from the graph and delivers only to `.grad`, as does
    # any Function that calls `backward` itself.
    with _torch.no_autocast(), grads_set_aside([*inputs, *(leaves if reentrant else ())]):
        returned = _torch.run_backward(outputs, seeds, () if reentrant else inputs, keep_graph=keep_graph)
        found = {name: p.grad for name, p in zip(names, inputs, strict=True) if p.grad is not None}
    for name, grad in zip(names, returned or (), strict=False):
        if grad is not None:
            found[name] = found[name] + grad if name in found else grad
    return found


def _survey(outputs: Sequence[Tensor]) -> tuple[bool, list[Tensor]]:
    """Return whether the graph holds a checkpoint that calls `backward` itself, and its leaves."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen: set[Any] = {None}
    reentrant, leaves = False, []
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            kind = type(node).__name__
            reentrant |= "Checkpoint" in kind
            if kind == "AccumulateGrad":
                leaves.append(node.variable)
            pending += [following for following, _ in node.next_functions]
    return reentrant, leaves
