import torch
from common import Net, make_loader, make_private, run_epoch
from opacus import PrivacyEngine


@torch.inference_mode()
def accuracy(model, loader):
    model.eval()
    return sum((model(x).argmax(1) == y).sum().item() for x, y in loader) / len(loader.dataset)


net, plain = Net(), make_loader(batch_size=2)
model, optimizer, loader = make_private(PrivacyEngine(), net, torch.optim.Adam(net.parameters()), plain)
run_epoch(model, optimizer, loader)
print(accuracy(model, plain))
