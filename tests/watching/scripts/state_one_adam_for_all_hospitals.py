import copy

import torch
from common import Net, make_loader, run_epoch


class Hospital:
    def __init__(self, seed):
        self.loader = make_loader(seed)

    def update(self, model, optimizer, weights):
        model.load_state_dict(weights)
        run_epoch(model, optimizer, self.loader)
        return copy.deepcopy(model.state_dict())


model = Net()
optimizer = torch.optim.AdamW(model.parameters())  # cause: DP741
weights = copy.deepcopy(model.state_dict())
updates = [Hospital(seed).update(model, optimizer, weights) for seed in range(2)]
