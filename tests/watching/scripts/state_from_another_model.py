import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine
from torch import nn


def load_state(optimizer, donor):
    other = torch.optim.RMSprop(donor.parameters())
    run_epoch(donor, other, make_loader(seed=1))
    optimizer.load_state_dict(other.state_dict())  # cause: DP502


net = Net()
optimizer = torch.optim.RMSprop(net.parameters())
load_state(optimizer, nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 2)))
run_epoch(*make_private(PrivacyEngine(), net, optimizer, make_loader()))
