import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine
from torch import nn


class Decay:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __call__(self):
        self.optimizer.max_grad_norm *= 0.8  # cause: DP711


net = Net()
options = {"grad_sample_mode": "ghost", "criterion": nn.CrossEntropyLoss()}
model, optimizer, criterion, loader = make_private(
    PrivacyEngine(), net, torch.optim.Adam(net.parameters()), make_loader(), **options
)
decay = Decay(optimizer)
for _ in range(2):
    run_epoch(model, optimizer, loader, criterion)
    decay()
