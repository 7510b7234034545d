"""How long a check takes: `python benchmarks/checks.py`."""

from __future__ import annotations

import functools
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torchvision
from steps import median_seconds, plain
from workloads import WORKLOADS, Workload, labelled

import dpcheck

EXAMPLES = Path(__file__).parents[1] / "examples"
ONE_STEP = (
    "import classifier as c; m = c.make_model(); o = c.make_optimizer(m); "
    "c.loss_fn(m, c.make_batch(5)).backward(); o.step()"
)


def python(*arguments: str) -> functools.partial[object]:
    return functools.partial(
        subprocess.run, [sys.executable, *arguments], cwd=EXAMPLES, check=True, capture_output=True
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    commands = {
        "script": ("-c", ONE_STEP),
        "check": ("-m", "dpcheck", "classifier.py"),
        "help": ("-m", "dpcheck", "--help"),
    }
    seconds = median_seconds({name: python(*arguments) for name, arguments in commands.items()})
    print(f"dpcheck --help: {seconds['help']:.2f} s")
    ratio = seconds["check"] / seconds["script"]
    print(f"a small model: {seconds['check']:.1f} s, {ratio:.2f}x a one-step script")
    large = {
        "distilgpt2": WORKLOADS["distilgpt2"],
        "ResNet-50": Workload(torchvision.models.resnet50, labelled(8, 3, 224, 224)),
    }
    for name, work in large.items():
        torch.manual_seed(0)
        model, data = work.make_model(), work.make_batch()
        check = functools.partial(dpcheck.check, model, data, work.loss_fn)
        seconds = median_seconds({"plain": plain(work, model, data), "check": check}, fewest_rounds=3)
        print(
            f"{name}: {seconds['check']:.1f} s, {seconds['check'] / seconds['plain']:.0f} plain steps",
            flush=True,
        )
