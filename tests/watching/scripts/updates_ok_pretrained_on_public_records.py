import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


def main():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    for seed in (1, 2):
        run_epoch(model, optimizer, make_loader(seed))
    run_epoch(*make_private(PrivacyEngine(), model, optimizer, make_loader()))


main()
