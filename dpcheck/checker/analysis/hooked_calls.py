"""Each call of a module that Opacus hooks, and whether its rows are the samples."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dpcheck.checker.analysis.runs import Run
from dpcheck.opacus import versions
from dpcheck.opacus.hook_plan import Hooked
from dpcheck.tracing.graph import CallEvidence, ModuleCall, Op, op_of
from dpcheck.tracing.transfer import across

Rows = Literal[
    "samples",  # Row i is sample i.
    "prefix",  # The same, for the first samples only.
    "undecided",  # As many rows as samples, but the graph cannot say whose they are.
    "shared",  # The rows read no data.
    "folded",  # A sample has several rows.
    "reordered",
    "selected",
    "other axis",  # A row spans samples.
]


@dataclass(eq=False)
class HookedCall:
    run: Run
    hooked: Hooked
    call: ModuleCall
    evidence: CallEvidence

    @property
    def live(self) -> bool:
        return self.call in self.run.flow.live_calls

    @property
    def settled(self) -> bool:
        """A backward pass within the loss went through this call, and the real one does not.

        Ghost clipping overwrites such a call's norms with the later ones, which is right.
        """
        return self.evidence.differentiated_at is not None and not self.live

    @property
    def is_loss(self) -> bool:
        return self.call in self.run.flow.loss_calls and self.rows != "prefix" and self.rows != "selected"

    @property
    def row_count(self) -> int:
        output, axis = self.evidence.output, self.hooked.sample_axis
        return output.shape[axis] if output is not None and output.dim() > axis else 0

    @functools.cached_property
    def rows(self) -> Rows:
        size, count, marks = self.run.batch.size, self.row_count, self.evidence.output_marks
        shadows, axis = self.run.trace.shadows, self.hooked.sample_axis
        if not count:
            return (
                "selected"
                if self.evidence.output is not None and self.evidence.output.dim() > axis
                else "other axis"
            )
        if marks is None or not shadows.summarise(marks)[0]:
            return "undecided" if count == size else "shared"
        if self.evidence.output_mixed:
            return "undecided" if count == size else "folded" if count > size else "other axis"
        high, low = self.marks_by_row()
        if bool((high + low > size + 1).any()):
            return "other axis"
        if count > size:
            return "folded"
        if bool(((high == torch.arange(1, count + 1, device="cpu")) | (high == 0)).all()):
            return "samples" if count == size else "prefix"
        return "reordered" if count == size else "selected"

    def marks_by_row(self) -> list[Tensor]:
        marks = self.evidence.output_marks
        assert marks is not None
        others = [dim for dim in range(marks.high.dim()) if dim != self.hooked.sample_axis]
        return [across(channel, others).reshape(-1).expand(self.row_count).long() for channel in marks]

    def rows_changed_at(self) -> Op | None:
        """Follow the input back to the op after which the rows stopped being the samples."""
        size, axis = self.run.batch.size, self.hooked.sample_axis
        op, origin = self.evidence.input_op, None
        while op is not None and op.effect.owned:
            if self.rows == "reordered":
                if op.name in ("index", "index_select", "gather", "flip", "roll", "sort"):
                    return op
            elif op.shape[axis : axis + 1] == (size,):
                break
            else:
                origin = op
            op = next((op_of(operand.node) for operand in op.operands if operand.owned), None)
        return origin

    @property
    def signature_problem(self) -> str:
        """Say why Opacus's hooks cannot take this call, if they cannot."""
        args, axis = self.evidence.args, self.hooked.sample_axis
        for number, arg in enumerate(args, 1):
            if not isinstance(arg, Tensor):
                return (
                    f"gets {_a_type(type(arg))} as positional argument {number}, where Opacus needs a tensor"
                )
        if not args:
            return "gets no positional input, and Opacus's hook sees no keyword arguments"
        returned = self.evidence.returned_type
        if not issubclass(returned, Tensor) and not (self.hooked.sampler and issubclass(returned, tuple)):
            return f"returns {_a_type(returned)}, where Opacus needs one tensor"
        if getattr(self.hooked.module, "include_last_offset", False):
            return "has include_last_offset=True, and Opacus reads the batch size from the offsets"
        if self.rows == "samples" and len(args) > 1 and args[-1].shape[axis : axis + 1] != (self.row_count,):
            return (
                "has a last positional input without the sample axis, and Opacus reads the batch size from it"
            )
        reaches_input = self.call in self.run.flow.calls_reaching_input or self.evidence.overwrites_input
        if self.evidence.input_nodes and not reaches_input and versions.has(versions.FULL_HOOKS):
            return "passes no gradient to an input that needs one, so Opacus's backward hook never runs"
        return ""

    @property
    def returns_view(self) -> bool:
        # The nodes are those of the outputs, and of their bases.
        return issubclass(self.evidence.returned_type, Tensor) and len(self.evidence.output_nodes) > 1


def _a_type(kind: type) -> str:
    return (
        "None"
        if kind is type(None)
        else f"{'an' if kind.__name__[0] in 'aeiouAEIOU' else 'a'} {kind.__name__}"
    )


def shared_order(calls: list[HookedCall]) -> list[int] | None:
    """Return each row's sample, if all the calls of a run sort the batch, and in the same way.

    Opacus adds a call with fewer rows to the first ones, so a call may stop short, as on packed sequences.
    """
    if not any(call.rows == "reordered" for call in calls):
        return None
    size, samples = calls[0].run.batch.size, dict[int, int]()
    for call in calls:
        if call.rows in ("samples", "prefix", "reordered", "selected") and call.row_count:
            for row, mark in enumerate(call.marks_by_row()[0].tolist()):
                if mark and samples.setdefault(row, mark - 1) != mark - 1:
                    return None
    return [samples[row] for row in range(size)] if len(set(samples.values())) == size else None


def hooked_calls(run: Run, plan: list[Hooked]) -> list[HookedCall]:
    by_module = {id(hooked.module): hooked for hooked in plan}
    return [
        HookedCall(run, by_module[id(call.module)], call, call.evidence)
        for call in run.trace.calls
        if call.evidence and id(call.module) in by_module
    ]
