"""Runs the model under controlled conditions, for numbers that confirm or refute a finding."""
