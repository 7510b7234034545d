"""Data, a model and a plain loop for the scripts in this folder."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Patients(Dataset):
    def __init__(self, size=96, seed=0):
        source = torch.Generator().manual_seed(seed)
        self.measurements = torch.randn(size, 5, generator=source).numpy()
        self.outcomes = (self.measurements.sum(1) > 0).astype("int64")

    def __len__(self):
        return len(self.outcomes)

    def __getitem__(self, index):
        return torch.from_numpy(self.measurements[index]), torch.tensor(self.outcomes[index])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8), nn.Tanh())
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x))


def make_loader(seed=0, batch_size=24):
    return DataLoader(Patients(seed=seed), batch_size=batch_size, shuffle=True)


def make_private(engine, model, optimizer, loader, max_grad_norm=1.0, **options):
    return engine.make_private(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        noise_multiplier=1.1,
        max_grad_norm=max_grad_norm,
        **options,
    )


def run_epoch(model, optimizer, loader, criterion=nn.functional.cross_entropy):
    model.train()
    for inputs, targets in loader:
        loss = criterion(model(inputs.to("cpu")), targets.to("cpu"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _join(rank, function, folder):
    dist.init_process_group(
        "gloo", init_method=f"file://{os.path.join(folder, 'store')}", rank=rank, world_size=2
    )
    function(rank)
    dist.destroy_process_group()


def on_two_ranks(function, start_method="fork"):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _join, args=(function, folder), nprocs=2, start_method=start_method
        )
