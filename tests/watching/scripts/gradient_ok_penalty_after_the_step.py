import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine
from torch import nn


class Proximal:
    """Steps, and then pulls the weights towards where they started."""

    def __init__(self, optimizer):
        self.optimizer, self.zero_grad = optimizer, optimizer.zero_grad
        self.centre = [p.detach().clone() for p in optimizer.params]

    def step(self):
        self.optimizer.step()
        for parameter, centre in zip(self.optimizer.params, self.centre, strict=True):
            parameter.data.lerp_(centre, 0.01)


net = Net()
model, optimizer, loader = make_private(
    PrivacyEngine(), net, torch.optim.Adam(net.parameters()), make_loader()
)
run_epoch(model, Proximal(optimizer), loader, nn.CrossEntropyLoss(label_smoothing=0.1))
