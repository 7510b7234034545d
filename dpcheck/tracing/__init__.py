"""Records one real run of a model and its loss into a `torch.fx.Graph`."""
