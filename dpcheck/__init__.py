"""Finds what breaks per-sample gradients in a PyTorch model before DP-SGD training."""

import os

from dpcheck.api import assert_ok, check
from dpcheck.errors import CannotCheckError, CheckError
from dpcheck.fixing import fix
from dpcheck.private import make_federated, make_private
from dpcheck.reporting.findings import Finding, Place, Report
from dpcheck.rewrites.results import CannotFixError, FixResult, Rewrite
from dpcheck.watching.api import Watcher, watch
from dpcheck_engine._base.source import hide_package

__all__ = [
    "CannotCheckError",
    "CannotFixError",
    "CheckError",
    "Finding",
    "FixResult",
    "Place",
    "Report",
    "Rewrite",
    "Watcher",
    "assert_ok",
    "check",
    "fix",
    "make_federated",
    "make_private",
    "watch",
]

hide_package(os.path.dirname(os.path.abspath(__file__)))
