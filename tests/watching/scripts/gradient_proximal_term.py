import torch
import torch.nn.functional as F
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


class Client:
    def __init__(self, net):
        self.centre = [p.detach().clone() for p in net.parameters()]
        self.private = make_private(
            PrivacyEngine(), net, torch.optim.SGD(net.parameters(), lr=0.1), make_loader()
        )

    def loss(self, scores, targets):
        loss = F.cross_entropy(scores, targets)
        for parameter, centre in zip(self.private[0].parameters(), self.centre, strict=True):
            loss += 0.05 * (parameter - centre).square().sum()  # cause: DP102
        return loss


client = Client(Net())
run_epoch(*client.private, client.loss)
