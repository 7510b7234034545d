import torch
import torch.nn.functional as F
from common import Net, make_loader, make_private
from opacus import PrivacyEngine
from torch import nn


class Trainer:
    def __init__(self):
        net = Net()
        self.scale = nn.Linear(2, 2)
        self.second = torch.optim.Adam(self.scale.parameters())
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        self.model, self.optimizer, self.loader = make_private(PrivacyEngine(), net, optimizer, make_loader())

    def fit(self):
        for x, y in self.loader:
            for optimizer in (self.optimizer, self.second):
                optimizer.zero_grad()
            F.cross_entropy(self.scale(self.model(x)), y).backward()
            self.optimizer.step()
            self.second.step()  # cause: DP701


Trainer().fit()
