"""Finds what breaks per-sample gradients in a PyTorch model before DP-SGD training."""

from dpcheck.api import assert_ok, check
from dpcheck.errors import CannotCheckError, CheckError
from dpcheck.reporting.findings import Finding, Place, Report

__all__ = ["CannotCheckError", "CheckError", "Finding", "Place", "Report", "assert_ok", "check"]
