"""Finds what a loss does whatever the data is. Its inputs are the model and a template, never a record."""
