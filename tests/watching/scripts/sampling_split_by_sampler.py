import torch
from common import Net, Patients, make_private, run_epoch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader


def make_loaders(records, held_out):
    order = torch.randperm(len(records)).tolist()
    sampler = torch.utils.data.SubsetRandomSampler(order[held_out:])  # cause: DP754
    return DataLoader(records, 24, sampler=sampler), DataLoader(records, 24, sampler=order[:held_out])


net = Net()
training, _ = make_loaders(Patients(), held_out=24)
run_epoch(*make_private(PrivacyEngine(), net, torch.optim.Adam(net.parameters()), training))
