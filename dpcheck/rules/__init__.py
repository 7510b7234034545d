"""One file a rule. Rules read facts and never each other, and importing them loads no torch."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from dpcheck.rules._rule import REGISTERED, Rule


@functools.cache
def catalogue() -> dict[str, Rule]:
    """Return the rules for models and those for training loops, by code."""
    for package in (__name__, "dpcheck.watching.rules"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            importlib.import_module(f"{package}.{module.name}")
    return dict(sorted(REGISTERED.items()))
