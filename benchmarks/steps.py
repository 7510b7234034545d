"""Time and peak memory of one whole training step, as multiples of plain PyTorch's.

    python benchmarks/steps.py [WORKLOAD ...] [--memory | --scaling] [--device cuda] [--bfloat16]

Contenders take turns in one process, with the same matrix kernels, and the median counts. Memory is measured
in a process for each contender, on Linux or on a GPU.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from level import run_level
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from workloads import WORKLOADS, Workload, own_loss

import dpcheck

Step = Callable[[], Any]
Data = tuple[Tensor, ...]
PRIVACY: dict[str, Any] = {"max_grad_norm": 1.0, "noise_multiplier": 1e-3}
SECONDS, PROCESSES = 15, 3


@dataclasses.dataclass(frozen=True)
class Setting:
    device: str = "cpu"
    bfloat16: bool = False
    enlarge: int = 1

    def make(self, name: str) -> tuple[Workload, nn.Module, Data]:
        work = WORKLOADS[name]
        model = work.make_model().to(self.device)
        columns = zip(*(work.make_batch() for _ in range(self.enlarge)), strict=True)
        data = tuple(torch.cat(column).to(self.device) for column in columns)

        def loss_fn(model: nn.Module, batch: Any) -> Tensor:
            with torch.autocast(torch.device(self.device).type, torch.bfloat16):
                return work.loss_fn(model, batch)

        return dataclasses.replace(work, loss_fn=loss_fn) if self.bfloat16 else work, model, data


def seconds_of(step: Step) -> float:
    start = time.perf_counter()
    step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3)


def drawn(data: Data) -> Data:
    return tuple(column[torch.arange(len(column))] for column in data)


def plain(work: Workload, model: nn.Module, data: Data) -> Step:
    optimizer = sgd(model)

    def step() -> None:
        optimizer.zero_grad()
        work.loss_fn(model, drawn(data)).backward()
        optimizer.step()

    return step


def bundled(work: Workload, model: nn.Module, data: Data, **options: Any) -> Step:
    dataset = torch.utils.data.TensorDataset(*data)
    return dpcheck.make_private(
        model, sgd(model), dataset, work.loss_fn, batch_size=len(dataset), **PRIVACY, **options
    ).step


def drop_in(work: Workload, model: nn.Module, data: Data) -> Step:
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), batch_size=len(data[0]))
    model, optimizer, loader = dpcheck.PrivacyEngine().make_private(
        module=model, optimizer=sgd(model), data_loader=loader, **PRIVACY
    )

    def step() -> None:
        for batch in loader:
            optimizer.zero_grad()
            work.loss_fn(model, batch).backward()
            optimizer.step()

    return step


def bundled_unpadded(work: Workload, model: nn.Module, data: Data) -> Step:
    """Records of their own lengths, and a collator that pads to the longest."""
    rows = zip(*data, strict=True)
    records = [tuple(field[: int(row[1].sum())] if field.ndim else field for field in row) for row in rows]

    def collate(records: list[Data]) -> Data:
        columns = zip(zip(*records, strict=True), (0, 0, -100), strict=True)
        return tuple(
            pad_sequence(list(c), True, value) if c[0].ndim else torch.stack(c) for c, value in columns
        )

    return dpcheck.make_private(
        model, sgd(model), records, work.loss_fn, batch_size=len(records), collate_fn=collate, **PRIVACY
    ).step


def with_opacus(model: Any, data: Data, mode: str, setting: Setting) -> Step:
    import opacus

    is_gpt = hasattr(model, "lm_head")
    if is_gpt and mode == "ghost":
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    private, optimizer, criterion, *_ = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=sgd(model),
        criterion=nn.CrossEntropyLoss(),
        data_loader=torch.utils.data.DataLoader(range(len(data[0])), batch_size=len(data[0])),  # type: ignore[arg-type]
        grad_sample_mode=mode,
        poisson_sampling=False,
        **PRIVACY,
    )

    def step() -> None:
        inputs, *mask, labels = drawn(data)
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=setting.bfloat16):
            if mask:
                # What Opacus needs: a row of positions for each sample, and a mean within each sample.
                positions = torch.arange(inputs.shape[1], device=inputs.device).repeat(len(inputs), 1)
                scores = private(
                    input_ids=inputs, attention_mask=mask[0], position_ids=positions
                ).logits.float()
            else:
                scores = private(inputs).float()
        if is_gpt:
            labels = F.pad(labels[:, 1:], (0, 1), value=-100)
        flat = scores.flatten(0, -2), labels.flatten()
        if mode == "ghost":
            loss = criterion(*flat, shape=scores.shape if scores.dim() > 2 else None)
        elif is_gpt:
            loss = (
                F.cross_entropy(*flat, reduction="none").view_as(labels).sum(1) / (labels >= 0).sum(1)
            ).mean()
        else:
            loss = F.cross_entropy(*flat)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    return step


def median_seconds(steps: dict[str, Step], fewest_rounds: int = 7) -> dict[str, float]:
    times: dict[str, list[float]] = {who: [] for who in steps}
    for step in steps.values():
        seconds_of(step)
    while len(next(iter(times.values()))) < fewest_rounds or sum(map(sum, times.values())) < SECONDS:
        for who, step in steps.items():
            # A contender that is many times slower has soon shown it.
            if not who.startswith("opacus") or sum(times[who]) < SECONDS / 4:
                times[who].append(seconds_of(step))
    return {who: statistics.median(found) for who, found in times.items()}


def compare_times(name: str, setting: Setting) -> str:
    work, model, data = setting.make(name)
    steps = {
        "plain": plain(work, copy.deepcopy(model), data),
        "dpcheck": bundled(work, copy.deepcopy(model), data),
        "drop-in": drop_in(work, copy.deepcopy(model), data),
    }
    if WORKLOADS[name].loss_fn is own_loss:
        steps["dpcheck, unpadded"] = bundled_unpadded(work, copy.deepcopy(model), data)
    steps |= {
        f"opacus {mode}": with_opacus(copy.deepcopy(model), data, mode, setting)
        for mode in ("hooks", "ghost")
    }
    seconds = median_seconds(steps, fewest_rounds=5)
    base = seconds.pop("plain")
    return f"plain {base * 1e3:.0f} ms; " + "; ".join(f"{who} {s / base:.2f}x" for who, s in seconds.items())


def _status(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measure_alone(name: str, setting: Setting, private: bool, copies: int) -> tuple[float, float]:
    """Return the peak megabytes of set-up and steps, less the imports', and the fastest step's seconds."""
    warnings.simplefilter("ignore")
    # An optimizer, the checker and the engine import most of their code at their first use.
    tiny = WORKLOADS["mlp"], nn.Linear(2, 10), (torch.randn(4, 2), torch.arange(4))
    (bundled(*tiny) if private else plain(*tiny))()
    if WORKLOADS[name].loss_fn is own_loss:
        from transformers import BertModel, GPT2Model  # noqa: F401
    imported = _status("VmRSS")
    work, model, data = setting.make(name)
    if copies > 1:
        size, data = len(data[0]), tuple(torch.cat([column] * copies) for column in data)
        imported += sum(column.nbytes for column in data) * (1 - 1 / copies) / 2**20
        step = bundled(work, model, data, max_physical_batch_size=size)
    else:
        step = bundled(work, model, data) if private else plain(work, model, data)
    fastest = min(seconds_of(step) for _ in range(3))
    on_gpu = setting.device.startswith("cuda")
    return torch.cuda.max_memory_allocated(setting.device) / 2**20 if on_gpu else _status(
        "VmHWM"
    ) - imported, fastest


def alone(name: str, setting: Setting, *, private: bool, copies: int = 1) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_alone, name, setting, private, copies).result()


def compare_memory(name: str, setting: Setting) -> str:
    # Where the host's allocator places things varies from process to process.
    runs = range(PROCESSES if setting.device == "cpu" else 1)
    base, own = (sorted(alone(name, setting, private=private)[0] for _ in runs) for private in (False, True))
    ratio = statistics.median(own) / statistics.median(base)
    return f"plain {base[0]:.0f} to {base[-1]:.0f} MB; dpcheck {own[0]:.0f} to {own[-1]:.0f} MB, {ratio:.2f}x"


def compare_scaling(name: str, setting: Setting) -> str:
    # From the second physical batch on, the sum so far is held beside the activations.
    once, twice, tenfold = (alone(name, setting, private=True, copies=copies) for copies in (1, 2, 10))
    return (
        f"ten physical batches take {tenfold[1] / once[1]:.1f}x the time of one, "
        f"{tenfold[0] / once[0]:.2f}x the memory of one and {tenfold[0] / twice[0]:.2f}x that of two"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--memory", dest="compare", action="store_const", const=compare_memory)
    parser.add_argument("--scaling", dest="compare", action="store_const", const=compare_scaling)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="under autocast")
    parser.add_argument(
        "--enlarge", type=int, default=1, metavar="N", help="N times the batch, to fill a GPU"
    )
    parser.add_argument("--as-installed", action="store_true", help="leave MKL's choice of kernels alone")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}")
    if arguments.device == "cpu" and not arguments.as_installed:
        run_level()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    setting = Setting(arguments.device, arguments.bfloat16, arguments.enlarge)
    # distilgpt2 is run only by name, since it must be downloaded.
    for workload in arguments.workloads or [name for name in WORKLOADS if name != "distilgpt2"]:
        print(f"{workload}: {(arguments.compare or compare_times)(workload, setting)}", flush=True)
