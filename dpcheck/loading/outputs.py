"""The floating-point tensors in whatever a model returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def floating_outputs(output: Any) -> list[torch.Tensor]:
    return list(_walk(output))


def prediction_of(output: Any) -> torch.Tensor | None:
    """Return the output that a criterion is applied to: the logits, or else the first."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return next(_walk(output if logits is None else logits), None)


def _walk(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if value.is_complex():
            yield torch.view_as_real(value)
        elif value.is_floating_point():
            yield value
    elif isinstance(value, Mapping):
        yield from _walk(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _walk(item)
    elif dataclasses.is_dataclass(value):
        yield from _walk([getattr(value, field.name) for field in dataclasses.fields(value)])
