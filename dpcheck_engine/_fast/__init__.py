"""The vectorised pass. With `path="loop"`, nothing here is imported."""
