"""A BiDAF-style reader, written as it would be without privacy in mind.

`dpcheck examples/reader.py` shows what Opacus cannot train here.
"""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, LETTERS, WIDTH = 200, 30, 16


class CharacterCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters = nn.Embedding(LETTERS, 8)
        self.conv = nn.Conv1d(8, WIDTH // 2, kernel_size=3)

    def forward(self, spelling):
        letters = self.letters(spelling).flatten(0, 1)
        features = self.conv(letters.transpose(1, 2)).relu().amax(2)
        return features.unflatten(0, spelling.shape[:2])


class Highway(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.transforms = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.gates = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, x):
        for transform, gate in zip(self.transforms, self.gates, strict=True):
            x = torch.lerp(x, transform(x).relu(), gate(x).sigmoid())
        return x


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH // 2).requires_grad_(False)
        self.characters = CharacterCNN()
        self.highway = Highway()
        self.encoder = nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.similarity = nn.Linear(WIDTH, WIDTH, bias=False)
        self.modelling = nn.LSTM(4 * WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
        self.span = nn.Linear(5 * WIDTH, 2)

    def embed(self, words, spelling):
        return torch.cat([self.words(words), self.characters(spelling)], dim=2)

    def forward(self, context, context_spelling, question, question_spelling):
        context = self.highway(self.embed(context, context_spelling))
        question = self.highway(self.embed(question, question_spelling))
        context, question = (self.encoder(text)[0] for text in (context, question))

        scores = self.similarity(context) @ question.mT
        to_question = scores.softmax(2) @ question
        to_context = scores.amax(2).softmax(1).unsqueeze(1) @ context
        fused = torch.cat([context, to_question, context * to_question, context * to_context], dim=2)
        return self.span(torch.cat([fused, self.modelling(fused)[0]], dim=2))


def make_model():
    return Reader()


def make_batch(n):
    return {
        "context": torch.randint(WORDS, (n, 20)),
        "context_spelling": torch.randint(LETTERS, (n, 20, 9)),
        "question": torch.randint(WORDS, (n, 6)),
        "question_spelling": torch.randint(LETTERS, (n, 6, 9)),
        "answer": torch.randint(20, (n, 2)).sort(dim=1).values,
    }


def loss_fn(model, batch):
    scores = model(batch["context"], batch["context_spelling"], batch["question"], batch["question_spelling"])
    return F.cross_entropy(scores, batch["answer"])
