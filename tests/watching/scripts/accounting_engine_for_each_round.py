import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


class Site:
    def __init__(self, seed):
        self.loader = make_loader(seed)

    def train(self, weights):
        model = Net()
        model.load_state_dict(weights)
        engine = PrivacyEngine()  # cause: DP761
        run_epoch(*make_private(engine, model, torch.optim.Adam(model.parameters()), self.loader))
        return model.state_dict()


sites, weights = [Site(0), Site(1)], Net().state_dict()
for _ in range(2):
    updates = [site.train(weights) for site in sites]
    weights = {name: (updates[0][name] + updates[1][name]) / 2 for name in weights}
