import copy

import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


def main():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.01)
    weights = copy.deepcopy(model.state_dict())
    for seed in range(2):
        model.load_state_dict(weights)
        private = make_private(PrivacyEngine(), model, optimizer, make_loader(seed))
        run_epoch(*private)
        private[0].to_standard_module()


main()
