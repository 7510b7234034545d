"""A next-word model whose head reuses the embedding's weight. Opacus trains it wrongly, in silence."""

import torch
import torch.nn.functional as F
from torch import nn


class NextWord(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.hidden = nn.Linear(16, 16)

    def forward(self, tokens):
        hidden = self.hidden(self.embed(tokens).mean(1)).tanh()
        return F.linear(hidden, self.embed.weight)


def make_model():
    return NextWord()


def make_batch(n):
    return torch.randint(100, (n, 12)), torch.randint(100, (n,))


def loss_fn(model, batch):
    tokens, following = batch
    return F.cross_entropy(model(tokens), following)
