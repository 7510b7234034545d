"""Reads `[tool.dpcheck]`, and finds the targets that it or a directory holds. Nothing here runs them."""


class ConfigError(ValueError):
    """The settings, the targets or the baseline cannot be used, so nothing is checked."""
