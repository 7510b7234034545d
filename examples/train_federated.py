"""FedAvg and FedProx with Adam: three owners of scikit-learn's digits train one model.

python examples/train_federated.py [--mu 0.1] [--rounds 20]
"""

import argparse

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset
from train_digits import DELTA, accuracy, load_data, make_model

import dpcheck

OWNERS, LOCAL_STEPS = ("north", "east", "south"), 5


def split_unevenly(dataset):
    """Give each owner most of the images of some digits, and a few of the rest."""
    images, labels = dataset.tensors
    position = torch.arange(len(labels))
    owner = torch.where(position % 2 == 0, labels, position) % len(OWNERS)
    return {name: TensorDataset(images[owner == i], labels[owner == i]) for i, name in enumerate(OWNERS)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mu", type=float, default=0.0, help="FedProx's weight; 0 is FedAvg")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()

    train_set, test_set = load_data()
    model = make_model()
    shared = [parameter.detach().clone() for parameter in model.parameters()]

    def loss_fn(model, batch):
        images, labels = batch
        distance = sum(
            (p - start).square().sum() for p, start in zip(model.parameters(), shared, strict=True)
        )
        return F.cross_entropy(model(images), labels) + arguments.mu / 2 * distance

    federation = dpcheck.make_federated(
        model,
        lambda model: torch.optim.Adam(model.parameters(), lr=0.02),
        split_unevenly(train_set),
        loss_fn,
        batch_size=128,
        max_grad_norm=1.0,
        target_epsilon=8.0,
        target_delta=DELTA,
        steps=arguments.rounds * LOCAL_STEPS,
    )
    for _ in range(arguments.rounds):
        federation.round(steps=LOCAL_STEPS)
        shared[:] = [parameter.detach().clone() for parameter in model.parameters()]

    print(f"test accuracy: {accuracy(model, test_set):.1%}")
    for name, training in federation.items():
        print(f"{name}: epsilon {training.epsilon():.3f} at delta {DELTA}")


if __name__ == "__main__":
    main()
