import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


def main():
    net, engine = Net(), PrivacyEngine()
    for trains_body in (False, True):
        net.body.requires_grad_(trains_body)
        optimizer = torch.optim.Adam(p for p in net.parameters() if p.requires_grad)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        private = make_private(engine, net, optimizer, make_loader())
        run_epoch(*private)
        scheduler.step()
        private[0].remove_hooks()


main()
