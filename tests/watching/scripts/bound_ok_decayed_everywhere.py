import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


def halve_bounds(optimizer):
    optimizer.max_grad_norms = [bound / 2 for bound in optimizer.max_grad_norms]
    optimizer.max_grad_norm /= 2


net = Net()
private = make_private(
    PrivacyEngine(),
    net,
    torch.optim.Adam(net.parameters()),
    make_loader(),
    [1.0, 0.5, 1.0, 0.5],
    clipping="per_layer",
)
for _ in range(2):
    run_epoch(*private)
    halve_bounds(private[1])
