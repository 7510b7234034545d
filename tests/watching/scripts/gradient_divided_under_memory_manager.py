import argparse

import torch
import torch.nn.functional as F
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--accumulate", type=int, default=3)
    parts = parser.parse_args().accumulate
    net = Net()
    model, optimizer, loader = make_private(
        PrivacyEngine(), net, torch.optim.Adam(net.parameters()), make_loader()
    )

    def criterion(scores, targets):
        return F.cross_entropy(scores, targets) / parts  # cause: DP722

    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=24 // parts, optimizer=optimizer
    ) as batches:
        run_epoch(model, optimizer, batches, criterion)


main()
