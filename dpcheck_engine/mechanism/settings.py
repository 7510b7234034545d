"""The options of a private run, checked once."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any


@dataclasses.dataclass(kw_only=True)
class Settings:
    """`dpcheck.make_private` documents each option. `parse_bounds` checks `max_grad_norm`."""

    batch_size: int
    max_grad_norm: float | Mapping[str, float]
    noise_multiplier: float | None = None
    target_epsilon: float | None = None
    target_delta: float | None = None
    epochs: float | None = None
    steps: int | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    collate_is_per_sample: bool = False
    max_physical_batch_size: int | None = None
    num_workers: int = 0
    public_record: Any = None
    host_noise: bool = False
    seed: int | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Settings:
        known = [field.name for field in dataclasses.fields(cls)]
        for name, value in options.items():
            if name not in known:
                nearest = difflib.get_close_matches(name, known, n=1)
                hint = f"Did you mean {nearest[0]}?" if nearest else f"The options are {', '.join(known)}."
                raise TypeError(f"unknown argument {name}={value!r}. {hint}")
        return cls(**options)

    def __post_init__(self) -> None:
        self.batch_size = whole("batch_size", self.batch_size, least=1)
        self.num_workers = whole("num_workers", self.num_workers, least=0)
        for name, least in (("steps", 1), ("max_physical_batch_size", 1), ("seed", 0)):
            if getattr(self, name) is not None:
                setattr(self, name, whole(name, getattr(self, name), least=least))
        for name, check in (
            ("noise_multiplier", not_negative),
            ("target_epsilon", positive),
            ("target_delta", probability),
            ("epochs", positive),
        ):
            if getattr(self, name) is not None:
                setattr(self, name, check(name, getattr(self, name)))
        for name in ("collate_is_per_sample", "host_noise"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise TypeError(f"collate_fn must be a function of a list of records, not {self.collate_fn!r}")
        self._check_noise()

    def _check_noise(self) -> None:
        if (self.noise_multiplier is None) == (self.target_epsilon is None):
            raise ValueError(
                "give either noise_multiplier or target_epsilon, not "
                f"noise_multiplier={self.noise_multiplier!r} and target_epsilon={self.target_epsilon!r}"
            )
        if self.target_epsilon is not None:
            if self.target_delta is None:
                raise ValueError(f"target_epsilon={self.target_epsilon!r} needs target_delta")
            if self.epochs is None and self.steps is None:
                raise ValueError(f"target_epsilon={self.target_epsilon!r} needs epochs or steps")


def count_steps(epochs: float | None, steps: int | None, dataset_size: int, batch_size: int) -> int:
    """An epoch is a whole number of steps, so that epochs run one at a time add up to the same."""
    if epochs is not None and steps is None:
        # Rounded first, or 1.1 epochs of 100 steps would be 111.
        total = round(positive("epochs", epochs) * -(-dataset_size // batch_size), 6)
        if total == math.inf:
            raise ValueError(f"epochs={epochs!r} is more steps than can be counted")
        return max(1, math.ceil(total))
    if steps is not None and epochs is None:
        return whole("steps", steps, least=1)
    raise ValueError(f"give either epochs or steps, not epochs={epochs!r} and steps={steps!r}")


def whole(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return int(value)


def positive(name: str, value: Any) -> float:
    if not 0 < _number(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}")
    return float(value)


def not_negative(name: str, value: Any) -> float:
    if not 0 <= _number(name, value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value!r}")
    return float(value)


def probability(name: str, value: Any) -> float:
    if not 0 < _number(name, value) < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, not {value!r}")
    return float(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)
