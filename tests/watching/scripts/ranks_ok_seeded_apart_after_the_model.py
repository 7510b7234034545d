import torch
from common import Net, make_loader, make_private, on_two_ranks, run_epoch
from opacus import PrivacyEngine
from torch import nn


def work(rank):
    torch.manual_seed(1234)
    model = nn.parallel.DistributedDataParallel(Net())
    torch.manual_seed(1234 + rank)
    run_epoch(*make_private(PrivacyEngine(), model, torch.optim.Adam(model.parameters()), make_loader()))


on_two_ranks(work)
