import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


def train(model, optimizer, loader):
    for x, y in loader:
        if x.shape[0] == 0:  # cause: DP753
            continue
        run_epoch(model, optimizer, [(x, y)])


net = Net()
train(*make_private(PrivacyEngine(), net, torch.optim.Adam(net.parameters()), make_loader(batch_size=2)))
