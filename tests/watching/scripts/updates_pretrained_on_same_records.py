import argparse

import torch
from common import Net, Patients, make_loader, make_private, run_epoch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, Subset


def pretrain(records):
    model = Net()
    run_epoch(model, torch.optim.Adam(model.parameters()), DataLoader(records, batch_size=16))  # cause: DP701
    return model.state_dict()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--warm-up", type=int, default=32)
    model = Net()
    model.load_state_dict(pretrain(Subset(Patients(), range(parser.parse_args().warm_up))))
    run_epoch(*make_private(PrivacyEngine(), model, torch.optim.Adam(model.parameters()), make_loader()))


main()
