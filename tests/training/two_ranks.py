"""The script that test_distribution.py runs under torchrun. Each scenario returns what its rank saw."""

import copy
import os
import sys
import warnings
from pathlib import Path

import torch
from torch import nn
from training.support import (
    Logged,
    build,
    loss_fn,
    make_data,
    make_model,
    movement,
    no_signal,
    weights,
    with_l2,
)

import dpcheck

RANK = int(os.environ.get("RANK", "0"))
BOUNDS = {"0": 0.6, "2": 0.8}


def failure(run):
    try:
        run()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def start(folder):
    model = make_model()
    model.register_buffer("flags", torch.rand(9) < 0.5)
    optimizer = torch.optim.Adam(model.parameters())
    if RANK == 0:
        loss_fn(model, make_data()[:]).backward()
        optimizer.step()
    own = weights(model)
    training = build(model, optimizer=optimizer, make=dpcheck.make_private, noise_multiplier=1.0)
    shared = weights(model)
    training.fit(steps=2, progress=False)
    return {"own": own, "shared": shared, "flags": model.flags, "end": weights(model)}


def signal(folder):
    steps = []
    for bounds, size, batch_size in ((BOUNDS, 7, 7), (1.0, 7, 7), (BOUNDS, 1, 1), (BOUNDS, 9, 1)):
        data = Logged(make_data(size))
        training = build(data=data, loss=with_l2, max_grad_norm=bounds, batch_size=batch_size, seed=0)
        for _ in range(25 if batch_size < size else 1):
            state, data.read = copy.deepcopy(training.model.state_dict()), []
            moved = movement(training)
            steps.append((bounds, size, batch_size, state, data.take(), moved))
    return steps


def noise(folder):
    model = nn.Sequential(nn.Linear(4, 400), nn.Tanh(), nn.Linear(400, 400))
    data = Logged(make_data(200))
    training = build(model, data, no_signal, batch_size=100, max_grad_norm=BOUNDS, noise_multiplier=3.0)
    data.take()
    return movement(training), data.take()


def checkpoints(folder):
    training = build(noise_multiplier=1.0)
    training.step()
    training.save(folder / "all.pt")
    training.step()
    if RANK == 0:
        training.save(folder / "first.pt")
    saved = weights(training.model)
    training.step()
    training.load(folder / "all.pt")
    training.load(folder / "first.pt")
    return training.steps, weights(training.model).equal(saved), failure(lambda: training.load(folder / "no"))


def errors(folder):
    broken = False

    def loss(model, batch):
        if broken and RANK == 1:
            raise OSError("the disk is gone")
        model.calls += 1
        return loss_fn(model, batch)

    model = make_model()
    model.register_buffer("calls", torch.zeros(()))
    training, found = build(model, loss=loss, noise_multiplier=1.0), {}
    before, broken = weights(model), True
    found["loss"] = failure(training.step)
    found["unchanged"] = weights(model).equal(before) and training.steps == 0
    broken = False
    training.noise_multiplier = 1.0 + RANK
    found["noise"] = failure(training.step)
    training.noise_multiplier = 1.0
    model[0].requires_grad_(RANK == 0)
    found["frozen"] = failure(training.step)
    model[0].requires_grad_(True)
    hook = training.optimizer.register_step_pre_hook(lambda *_: None if RANK else 1 / 0)
    found["optimizer"] = failure(training.step)
    hook.remove()
    training.step()
    found["end"] = [*weights(model).tolist(), model.calls.item(), training.steps]
    found["argument"] = failure(lambda: build(make=dpcheck.make_private, batch_size=5 + 100 * RANK))
    found["dataset"] = failure(lambda: build(data=make_data(12 + RANK), batch_size=4))
    found["ddp"] = failure(
        lambda: build(nn.parallel.DistributedDataParallel(make_model()), make=dpcheck.make_private)
    )
    return found


def main(folder):
    warnings.simplefilter("ignore")
    seen = {}
    for scenario in (start, signal, noise, checkpoints, errors):
        torch.manual_seed(RANK if scenario is start else 0)
        seen[scenario.__name__] = scenario(folder)
    torch.save(seen, folder / f"rank{RANK}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
