"""Facts about a model and its loss, computed once and read by the rules."""
