"""Transfer rules for ops that move elements: the marks move the same way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dpcheck.tracing.transfer import Step, across, everything, join, transfer
from dpcheck_engine._base.nested import map_tensors, tensors_in


@transfer(
    "cat stack flip roll rot90 repeat tril triu block_diag diag_embed constant_pad_nd slice_scatter "
    "select_scatter diagonal_scatter slice_backward select_backward unfold_backward split_with_sizes_copy "
    "unbind_copy view_copy"
)
def rearrange(step: Step) -> list[Tensor]:
    arguments = {name: map_tensors(step.full, value) for name, value in step.arguments.items()}
    arguments.pop("out", None)
    if step.name == "constant_pad_nd":
        arguments["value"] = 0
    return tensors_in(getattr(torch.ops.aten, step.name)(*arguments.values()))


@transfer("_pack_padded_sequence")
def pack(step: Step) -> list[Tensor]:
    return [step.operator(step.full(step.first), step["lengths"], step["batch_first"])[0]]


@transfer("sort topk")
def order(step: Step) -> Tensor:
    if _alike_along(step, step["dim"]):
        return step.marks(step.first)
    # An index belongs to the element that it points at: sorting routes rows without mixing them.
    return step.full(step.first).gather(step["dim"], step.outputs[1].cpu())


def _alike_along(step: Step, dim: int) -> bool:
    """Tell whether the positions along `dim` have the same owners, so that the indices need not be read."""
    marks = step.marks(step.first)
    return not marks.dim() or marks.shape[dim] == 1


@transfer("nonzero")
def positions(step: Step) -> Tensor:
    return step.full(step.first)[step.first.cpu() != 0].unsqueeze(1)


@transfer("masked_select")
def masked_select(step: Step) -> Tensor:
    marks = join(*map(step.full, step.inputs))
    return marks.masked_select(step["mask"].cpu())


@transfer("repeat_interleave")
def repeat_interleave(step: Step) -> Tensor:
    return step.full(step.first)[step.outputs[0].cpu()]


@transfer("embedding")
def embedding(step: Step) -> Tensor:
    rows = across(step.marks(step["weight"]), [1])
    return join(
        rows[step["indices"].cpu()] if len(rows) > 1 else rows[0], step.marks(step["indices"]).unsqueeze(-1)
    )


@transfer("embedding_renorm")
def embedding_renorm(step: Step) -> Tensor:
    return everything(step)


@transfer("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(step: Step) -> list[Tensor]:
    tokens = join(*map(step.full, tensors_in([step["indices"], step["per_sample_weights"]])))
    bags = torch.bucketize(torch.arange(len(tokens)), step["offsets"].cpu().long(), right=True) - 1
    marks = tokens.new_zeros(len(step["offsets"])).scatter_reduce(0, bags, tokens, "amax")
    return [join(marks[: len(step.outputs[0]), None], everything(step, [step["weight"]]))]


@transfer("index _unsafe_index index_select gather take")
def read_at(step: Step) -> Tensor:
    if step.name == "gather" and _alike_along(step, step["dim"]):
        window = tuple(slice(size) for size in step["index"].shape)
        return join(step.marks(step.first)[window], step.marks(step["index"]))
    return join(*_address(step, step.full(step.first)))


@transfer(
    "index_put _index_put_impl _unsafe_index_put scatter scatter_add scatter_reduce index_add index_copy "
    "index_reduce index_fill masked_scatter"
)
def write_at(step: Step) -> Tensor:
    target = step.first
    places, marks = _address(step, torch.arange(target.numel()).view(target.shape))
    sources = tensors_in([step[name] for name in ("values", "src", "source", "value")])
    for source in map(step.full, sources):
        if step.name == "masked_scatter":
            source = source.reshape(-1)[: places.numel()]
        elif step.name.startswith("scatter"):
            source = source[tuple(slice(size) for size in places.shape)]
        marks = join(marks, source)
    keeps = bool(step["accumulate"] or step["reduce"]) or step.name.endswith("add")
    marks = torch.broadcast_tensors(marks, places)[0].reshape(-1)
    written = (
        step.full(target).reshape(-1).scatter_reduce(0, places.reshape(-1), marks, "amax", include_self=keeps)
    )
    return written.view(target.shape)


def _address(step: Step, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `values` that the op's indices pick, and the indices' marks in the same arrangement."""
    if step["indices"] is not None:
        return _advanced_index(step, values, step["indices"])
    if step.name == "masked_scatter":
        mask = step["mask"].cpu().expand(values.shape)
        return values[mask], step.full(step["mask"]).expand(values.shape)[mask]
    index, marks = step["index"].cpu().long(), step.marks(step["index"])
    if step.name == "take":
        return values.take(index), marks
    if step.name.startswith("index"):
        dim = step["dim"] % max(values.dim(), 1)
        return values.index_select(dim, index), marks.reshape(
            [-1 if d == dim else 1 for d in range(values.dim())]
        )
    return values.gather(step["dim"], index), marks


def _advanced_index(step: Step, values: Tensor, indices: list[Any]) -> tuple[Tensor, Tensor]:
    picked = torch.ops.aten.index(values, [None if index is None else index.cpu() for index in indices])
    used = [position for position, index in enumerate(indices) if index is not None]
    marks = join(
        *(
            step.full(index)[index.cpu().bool()]
            if index.dtype in (torch.bool, torch.uint8)
            else step.marks(index)
            for index in tensors_in(indices)
        )
    )
    # Indices that are not next to each other put their axes first.
    before = used[0] if used[-1] - used[0] + 1 == len(used) else 0
    return picked, marks.reshape([1] * before + [*marks.shape] + [1] * (picked.dim() - before - marks.dim()))
