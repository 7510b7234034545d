"""One file a rule. Rules read facts and never each other, and importing them loads no torch."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from dpcheck.rules._rule import REGISTERED, Rule


@functools.cache
def catalogue() -> dict[str, Rule]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return dict(sorted(REGISTERED.items()))
