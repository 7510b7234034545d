import sys

import torch
from common import Net, make_loader, make_private, on_two_ranks, run_epoch
from opacus import PrivacyEngine
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel


def work(rank):
    torch.manual_seed(1234)  # cause: DP771
    model = DifferentiallyPrivateDistributedDataParallel(Net())
    run_epoch(*make_private(PrivacyEngine(), model, torch.optim.Adam(model.parameters()), make_loader()))


if __name__ == "__main__":
    on_two_ranks(work, *sys.argv[1:])
