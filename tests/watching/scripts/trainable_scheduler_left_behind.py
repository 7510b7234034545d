import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


class Experiment:
    def __init__(self):
        self.net = Net()
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 2)  # cause: DP734

    def run(self):
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.05)
        private = make_private(PrivacyEngine(), self.net, self.optimizer, make_loader())
        for _ in range(2):
            run_epoch(*private)
            self.scheduler.step()


Experiment().run()
