"""From a dataset to batches, in such a way that no record can change another's rows."""
