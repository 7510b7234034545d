import argparse

import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


def set_seed(seed):
    torch.manual_seed(seed)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=7)
    net = Net()
    private = make_private(PrivacyEngine(), net, torch.optim.Adam(net.parameters()), make_loader())
    for _ in range(2):
        set_seed(parser.parse_args().seed)  # cause: DP764
        run_epoch(*private)


main()
