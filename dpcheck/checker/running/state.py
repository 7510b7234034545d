"""Finds what a pass leaves behind, and whether that depends on the data."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from dpcheck.checker.running.randomness import seed_torch
from dpcheck.checker.running.runner import Runner
from dpcheck.checker.running.snapshot import Key, values_in
from dpcheck.tracing.batches import Batch
from dpcheck.tracing.graph import Op, Trace, op_of, readers_of
from dpcheck.tracing.torch_internals import reentrant_checkpoints_inlined
from dpcheck_engine._base.values import own_copy, same


@dataclass(frozen=True)
class Write:
    name: str
    kind: Literal["parameter", "buffer", "attribute"]
    # The graph shows samples in the value.
    owned: bool
    op: Op | None


@dataclass(frozen=True)
class Leaks:
    # Parameters and buffers, which are saved with the model.
    saved: list[Write]
    attributes: list[Write]
    attributes_are_read: bool


@contextlib.contextmanager
def writes_of_pass(runner: Runner) -> Iterator[Callable[[Trace], dict[Key, Write]]]:
    """Enter before a recorded pass, and call what this yields after it."""
    before = values_in(runner.root, runner.loss_fn)
    arrays = {key: _copy(value) for key, value in before.items() if not isinstance(value, Tensor)}

    def find(trace: Trace) -> dict[Key, Write]:
        kinds: dict[int, Literal["parameter", "buffer"]] = {id(b): "buffer" for b in runner.root.buffers()}
        kinds |= {id(parameter): "parameter" for parameter in runner.root.parameters()}
        writes = {}
        for key, value in values_in(runner.root, runner.loss_fn).items():
            name = key.name
            if not isinstance(value, Tensor):
                if key not in arrays or not same(arrays[key], value):
                    writes[key] = Write(name, "attribute", False, _escape_near(trace, name))
                continue
            owned = trace.shadows.summarise(trace.shadows.read(value))[0]
            was = runner.value_after_reset(value) if id(before.get(key)) == id(value) else None
            if owned or was is None or not same(was, value):
                last = trace.shadows.of(value).last_write
                op = (
                    (last and op_of(last))
                    or _escape_near(trace, name)
                    or (last and next(readers_of(last), None))
                )
                writes[key] = Write(name, kinds.get(id(value), "attribute"), owned, op)
        return writes

    yield find


def _escape_near(trace: Trace, name: str) -> Op | None:
    escapes = [op for op in trace.ops if op.escapes]
    own = [op for op in escapes if op.call and op.call.path == name.rpartition(".")[0]]
    return next(reversed(own or escapes), None)


def find_leaks(runner: Runner, batch: Batch, writes: dict[Key, Write]) -> Leaks:
    if not writes:
        return Leaks([], [], False)
    variants = [None, [0] * batch.size, [1] * batch.size]
    states = [state for rows in variants if (state := _state_after(runner, batch, rows, writes)) is not None]
    leaks = {
        key: write
        for key, write in writes.items()
        if write.owned or any(not same(states[0][key], other[key]) for other in states[1:])
    }
    saved = [key for key, write in leaks.items() if write.kind != "attribute"]
    attributes = [write for write in leaks.values() if write.kind == "attribute"]
    are_read = bool(attributes) and _later_pass_differs(runner, batch, variants, saved)
    return Leaks([leaks[key] for key in saved], attributes, are_read)


def _copy(value: Any) -> Any:
    return own_copy(value, objects=False)


def _forward(
    runner: Runner, batch: Batch, rows: Sequence[int] | None, backward: bool = False
) -> float | None:
    try:
        with reentrant_checkpoints_inlined(), runner.pinned(batch, rows) as part:
            loss = runner.loss(part)
            # A backward hook may write state too.
            if backward and loss.requires_grad:
                torch.autograd.grad(loss, list(runner.parameters.values()), allow_unused=True)
            return float(loss.detach())
    except Exception:
        # A batch of one repeated sample is ours, and the loss need not accept it.
        return None


def _state_after(
    runner: Runner, batch: Batch, rows: Sequence[int] | None, writes: dict[Key, Write]
) -> dict[Key, Any] | None:
    runner.reset()
    backward = any(
        not write.owned and write.kind != "attribute" and write.op is None for write in writes.values()
    )
    if _forward(runner, batch, rows, backward) is None:
        return None
    values = values_in(runner.root, runner.loss_fn)
    return {key: _copy(values.get(key)) for key in writes}


def _later_pass_differs(
    runner: Runner, batch: Batch, variants: list[list[int] | None], saved: list[Key]
) -> bool:
    for training in (True, False):
        losses, buffers = [], []
        for rows in variants:
            runner.reset()
            before = values_in(runner.root, runner.loss_fn)
            clean = {key: _copy(before.get(key)) for key in saved}
            if _forward(runner, batch, rows) is None:
                continue
            # Buffers that leak are reported by themselves, and must not be blamed on an attribute.
            for key, value in values_in(runner.root, runner.loss_fn).items():
                if isinstance(clean.get(key), Tensor):
                    value.data = clean[key]
            if not training:
                runner.model.eval()
            seed_torch(0)
            losses.append(_forward(runner, batch, None))
            buffers.append(list(map(_copy, runner.root.buffers())))
        if not all(all(map(same, buffers[0], other)) for other in buffers[1:]):
            return True
        if training and None in losses:
            return True
        values = [loss for loss in losses if loss is not None]
        if any(not math.isclose(values[0], other, rel_tol=1e-7) for other in values[1:]):
            return True
    return False
