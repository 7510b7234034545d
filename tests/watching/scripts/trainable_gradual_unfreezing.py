import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


def set_trainable(module, trainable):
    for parameter in module.parameters():
        parameter.requires_grad = trainable


net = Net()
set_trainable(net.body, False)
private = make_private(PrivacyEngine(), net, torch.optim.Adam(net.parameters()), make_loader())
run_epoch(*private)
set_trainable(net.body, True)  # cause: DP731
run_epoch(*private)
