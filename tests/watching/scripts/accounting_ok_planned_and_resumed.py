import torch
from common import Net, make_loader, run_epoch
from opacus import PrivacyEngine


def start(seed):
    torch.manual_seed(seed)
    net, engine = Net(), PrivacyEngine(accountant="rdp")
    private = engine.make_private_with_epsilon(
        module=net,
        optimizer=torch.optim.Adam(net.parameters()),
        data_loader=make_loader(),
        max_grad_norm=1.0,
        target_epsilon=4.0,
        target_delta=1e-5,
        epochs=2,
    )
    return engine, private


engine, private = start(seed=1)
run_epoch(*private)
saved = {"weights": private[0].state_dict(), "accountant": engine.accountant.state_dict()}
engine, private = start(seed=2)
private[0].load_state_dict(saved["weights"])
engine.accountant.load_state_dict(saved["accountant"])
run_epoch(*private)
