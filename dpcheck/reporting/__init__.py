"""Findings, and the formats that they are printed in. Nothing here imports torch."""
