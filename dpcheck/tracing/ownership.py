"""Carries marks through one op, and says what the op did to the samples."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dpcheck.torch_internals import Operator, signature_of, unobserved
from dpcheck.tracing import movement, transfer
from dpcheck.tracing.shadows import Marks, Shadows
from dpcheck.tracing.transfer import Step, Transfer
from dpcheck_engine._base.nested import tensors_in

_SPATIAL = re.compile(r"(pool|upsample_\w+|_pad)[123]d(_with_indices|_aa)?$")
_DEFAULT_IGNORE_INDEX = -100
_MEAN = 1


@dataclass
class Effect:
    """What one op did to the samples."""

    owned: bool = False
    # Some element of the result has several owners.
    mixed: bool = False
    # The op brought different samples together.
    merges: bool = False
    # Something with several owners went into rows that still stand for one sample each. The rows keep
    # their owner, so that later faults are found too and this one is not reported again.
    absorbs: bool = False
    # The order of the result depends on several samples.
    routes: bool = False
    # It pairs different samples up before it adds them, as a loss on broadcast shapes does.
    crosses: bool = False
    # The op has no rule, so it is taken to mix everything.
    unknown: bool = False
    # For a mean whose divisor the data can change: what it counts.
    divides_by: str = ""
    # Every sample of this batch counts the same towards that divisor, or towards this sum.
    even: bool = False


def _rule_for(operator: Operator) -> Transfer | None:
    signature = signature_of(operator)
    name = signature.name
    if name == "normal" and signature.written:
        return transfer.nothing
    if name in transfer.TRANSFERS:
        return transfer.TRANSFERS[name]
    if signature.pointwise:
        return transfer.pointwise
    if signature.reduction:
        return transfer.reduction
    if _SPATIAL.search(name):
        return transfer.spatial
    if name.startswith("_scaled_dot_product") and "backward" not in name:
        return transfer.attention
    if name.lstrip("_").startswith("linalg_"):
        return transfer.matrix_function
    return None


class Propagation:
    """The marks of one op's inputs, read before it runs, and then carried to its outputs."""

    def __init__(self, shadows: Shadows, operator: Operator, arguments: dict[str, Any]) -> None:
        self.shadows, self.operator, self.arguments = shadows, operator, arguments
        self.signature = signature_of(operator)
        self.inputs = tensors_in([value for name, value in arguments.items() if name != "out"])
        with unobserved():
            self.before = {id(tensor): shadows.read(tensor) for tensor in self.inputs}
            self.summaries = {key: shadows.summarise(marks) for key, marks in self.before.items()}
        self.reads_owned = any(owned for owned, _ in self.summaries.values())
        self.reads_mixed = any(mixed for _, mixed in self.summaries.values())

    def written(self) -> list[Tensor]:
        if self.signature.changes_layout_only:
            return []
        return (
            tensors_in([self.arguments[name] for name in self.signature.written]) + self._running_statistics()
        )

    def _running_statistics(self) -> list[Tensor]:
        # Batch norm's schema does not admit that it writes these.
        if not transfer.uses_batch_statistics(self.signature.name, self.arguments):
            return []
        return tensors_in([self.arguments.get("running_mean"), self.arguments.get("running_var")])

    def finish(self, result: Any) -> Effect:
        with unobserved():
            return self._finish(result)

    def _finish(self, result: Any) -> Effect:
        outputs, written = tensors_in(result) or self.written(), self.written()
        sources = [self.shadows.of(tensor) for tensor in self.inputs]
        if not self.reads_owned:
            for tensor in written:
                self.shadows.write(tensor, None)
            return Effect()
        if not outputs:
            return Effect(owned=True, mixed=self.reads_mixed)
        if not written and all(self.shadows.of(output) in sources for output in outputs):
            return self._summarise(Effect(), [self.shadows.read(output) for output in outputs])

        steps = [self._step(channel, outputs) for channel in range(2)]
        effect, marks = self._apply(steps)
        for tensor in written:
            if not any(tensor is output for output in outputs):
                self.shadows.write(tensor, self._everything(steps, tensor))
        for output, found in zip(outputs, marks, strict=True):
            self.shadows.write(output, found)
        return effect

    def _step(self, channel: int, outputs: list[Tensor]) -> Step:
        def marks(tensor: Tensor) -> Tensor:
            found = self.before[id(tensor)]
            return found[channel] if found else torch.zeros([1] * tensor.dim(), dtype=self.shadows.dtype)

        return Step(self.signature.name, self.operator, self.arguments, self.inputs, outputs, marks)

    def _apply(self, steps: list[Step]) -> tuple[Effect, list[Marks | None]]:
        rule, step = _rule_for(self.operator), steps[0]
        try:
            marks = _run(rule, steps) if rule else None
        except (RuntimeError, IndexError, ValueError, TypeError):
            # A form of the op that its rule does not foresee is as good as an op without a rule.
            marks = None
        if marks is None:
            return self._apply_unknown(steps)

        effect = self._summarise(Effect(), marks)
        effect.merges = effect.mixed and not self.reads_mixed
        if rule is transfer.pointwise and self.reads_mixed and step.outputs[0].numel() > 1:
            marks = self._prefer_single_owners(steps, marks, effect)
        elif effect.merges and rule in (transfer.scan, transfer.batch_norm, transfer.trailing_norm):
            if step.outputs[0].shape == step.first.shape:
                marks[0], effect.absorbs = self.before[id(step.first)], True
        elif rule is movement.order and not self.reads_mixed:
            spread = Marks(*(transfer.across(s.marks(s.first), [s["dim"]]) for s in steps))
            effect.routes = self.shadows.summarise(spread)[1]
            effect.merges = effect.absorbs = effect.routes and step.name == "topk"
        if step.name == "embedding" and step["scale_grad_by_freq"]:
            effect.routes = True
        if effect.merges and (rule is transfer.loss or step.name in ("dot", "vdot")):
            terms = transfer.loss_terms if rule is transfer.loss else transfer.pointwise
            effect.crosses = self.shadows.summarise(Marks(*map(terms, steps)))[1]
        if effect.crosses:
            return effect, marks
        if step.name == "mean" or (rule is transfer.loss and step["reduction"] == _MEAN):
            effect.divides_by, effect.even = self._divisor(step) if effect.mixed else ("", False)
        elif (
            step.name == "sum" and effect.merges and step.first.dtype is torch.bool and not step.first.is_meta
        ):
            effect.even = not self._counts_differ(step.full(step.first)[step.first.cpu()])
        return self._summarise(effect, marks), marks

    def _apply_unknown(self, steps: list[Step]) -> tuple[Effect, list[Marks | None]]:
        outputs = steps[0].outputs
        marks: list[Marks | None] = [self._everything(steps, output) for output in outputs]
        effect = self._summarise(Effect(unknown=True), marks)
        effect.merges = effect.mixed and not self.reads_mixed
        source = next(tensor for tensor in self.inputs if self.summaries[id(tensor)][0])
        for position, output in enumerate(outputs):
            if effect.merges and source.dim() and output.shape[:1] == source.shape[:1]:
                rows = (transfer.across(s.marks(source), range(1, source.dim())) for s in steps)
                marks[position] = Marks(*(row.reshape([-1] + [1] * (output.dim() - 1)) for row in rows))
                effect.absorbs = True
        return self._summarise(effect, marks), marks

    def _everything(self, steps: list[Step], output: Tensor) -> Marks:
        return Marks(*(transfer.everything(step).reshape([1] * output.dim()) for step in steps))

    def _summarise(self, effect: Effect, marks: list[Marks | None]) -> Effect:
        summaries = [self.shadows.summarise(found) for found in marks]
        effect.owned, effect.mixed = (any(column) for column in zip(*summaries, strict=True))
        return effect

    def _prefer_single_owners(
        self, steps: list[Step], marks: list[Marks | None], effect: Effect
    ) -> list[Marks | None]:
        def without_mixed(step: Step) -> Step:
            def read(tensor: Tensor) -> Tensor:
                found = self.before[id(tensor)]
                return step.marks(tensor) * ~self.shadows.mixed(found) if found else step.marks(tensor)

            return dataclasses.replace(step, marks=read)

        single, joined = _run(transfer.pointwise, [without_mixed(step) for step in steps])[0], marks[0]
        assert single is not None and joined is not None
        effect.absorbs, effect.merges = self.shadows.summarise(single)
        preferred = Marks(*(torch.where(single.high > 0, a, b) for a, b in zip(single, joined, strict=True)))
        return [preferred if found else None for found in marks]

    def _divisor(self, step: Step) -> tuple[str, bool]:
        if step.name.startswith("nll") and not step["target"].is_meta:
            weight, target = step["weight"], step["target"]
            if weight is not None and self.summaries[id(target)][0] and bool(weight.min() != weight.max()):
                return "class weights", False
            counted = (target != step["ignore_index"]).cpu()
            if step["ignore_index"] != _DEFAULT_IGNORE_INDEX or not bool(counted.all()):
                return "labels", not self._counts_differ(step.full(target)[counted])
        if self.reads_mixed:
            return "", False
        terms = step.marks(step.first) if step.name == "mean" else transfer.loss_terms(step)
        return ("rows", False) if self._counts_differ(terms) else ("", False)

    def _counts_differ(self, owners: Tensor) -> bool:
        counts = torch.bincount(owners.reshape(-1), minlength=self.shadows.batch_size + 1)[1:]
        return bool(counts.min() != counts.max())


def _run(rule: Transfer, steps: list[Step]) -> list[Marks | None]:
    outputs = steps[0].outputs
    channels = [rule(step) for step in steps]
    marks: list[Marks | None] = []
    for position, output in enumerate(outputs):
        if isinstance(channels[0], list):
            pair = [channel[position] for channel in channels] if position < len(channels[0]) else []
        else:
            pair = tensors_in(channels) if output.shape == outputs[0].shape else []
        marks.append(Marks(*(_fit(channel, output) for channel in pair)) if pair else None)
    return marks


def _fit(marks: Tensor, output: Tensor) -> Tensor:
    marks = marks.reshape([1] * (output.dim() - marks.dim()) + [*marks.shape])
    marks.expand(output.shape)  # Raises if the rule got the shape wrong.
    return marks
