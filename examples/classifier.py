"""A small text classifier that Opacus trains as it is written."""

import torch
import torch.nn.functional as F
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.hidden = nn.Linear(16, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, tokens):
        return self.head(self.hidden(self.embed(tokens)).tanh().mean(1))


def make_model():
    return Classifier()


def make_batch(n):
    return torch.randint(100, (n, 12)), torch.randint(4, (n,))


def loss_fn(model, batch):
    tokens, labels = batch
    return F.cross_entropy(model(tokens), labels)


def make_optimizer(model):
    return torch.optim.Adam(model.parameters())
