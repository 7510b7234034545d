"""Recognises a generator's state or a model's weights when they come again."""

from __future__ import annotations

import array
from collections.abc import Iterable

import torch
from torch import Tensor

from dpcheck.watching.records import digest

_SLOTS = 1 << 16
_MOST_ELEMENTS = 512


class Seen:
    """A set of fingerprints in fixed memory.

    It never errs by recognising one. A long run crowds some out, but a replay repeats many in a row. One
    table keeps the first arrival in each slot, for a restart, and the other the last, for a rollback.
    """

    def __init__(self) -> None:
        self._first, self._last = (array.array("q", bytes(8 * _SLOTS)) for _ in range(2))

    def __contains__(self, fingerprint: int) -> bool:
        return fingerprint in (self._first[fingerprint % _SLOTS], self._last[fingerprint % _SLOTS])

    def add(self, fingerprint: int) -> bool:
        """Return whether it was there already."""
        known, slot = fingerprint in self, fingerprint % _SLOTS
        self._first[slot] = self._first[slot] or fingerprint
        self._last[slot] = fingerprint
        return known


def of_generator(generator: torch.Generator | None, device: torch.device | None = None) -> int | None:
    """Return nothing for a generator that has no state to repeat, such as the secure one."""
    if generator is not None:
        return (
            digest(generator.get_state())
            if type(generator) is torch.Generator and _has_state(generator)
            else None
        )
    if device is None or device.type == "cpu":
        return digest(torch.default_generator.get_state())
    return digest(torch.get_device_module(device).get_rng_state(device))


def is_default(generator: torch.Generator) -> bool:
    return generator is torch.default_generator


def _has_state(generator: torch.Generator) -> bool:
    try:
        generator.get_state()
    except RuntimeError:
        return False
    return True


def of_weights(parameters: Iterable[Tensor]) -> int:
    parts = [p.detach().reshape(-1)[:: p.numel() // _MOST_ELEMENTS + 1].float().cpu() for p in parameters]
    return digest(torch.cat(parts))
