"""One file a rewrite, and the transaction that applies them. Only `results` is free of torch."""
