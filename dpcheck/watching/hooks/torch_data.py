"""Data loaders: which sample each batch belongs to."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from torch import Tensor
from torch.utils import data

from dpcheck.torch_internals import base_of
from dpcheck.tracing.sources import Stack
from dpcheck.watching.internals import LoaderIterator
from dpcheck.watching.labels import Epoch, Sample
from dpcheck.watching.loop import Failed, Loop, Observer
from dpcheck.watching.sites import here
from dpcheck.watching.tables import IdTable
from dpcheck_engine._base.nested import children_of, tensors_in


def install(loop: Loop) -> None:
    epochs: IdTable[Epoch] = IdTable()
    latest = loop.samples.latest
    for kind in (data.DataLoader, data.WeightedRandomSampler, data.SubsetRandomSampler, data.RandomSampler):
        loop.note_calls(kind, "__init__", "built")
    for other in (data.DistributedSampler, data.Subset, data.ConcatDataset):
        loop.note_calls(other, "__init__", "built")

    def begin(iterator: Any, built: Stack | None) -> Epoch:
        sampler = iterator._index_sampler
        # Opacus's `BatchMemoryManager` cuts up the batches of the sampler inside it.
        inner = sampler.sampler if type(sampler).__name__ == "BatchSplittingSampler" else sampler
        epoch = epochs[iterator] = Epoch(
            records=loop.catalogue.visited_by(
                sampler, iterator._dataset, holder=sampler if hasattr(sampler, "__weakref__") else iterator
            ),
            loader_built=built,
            has_fixed_batches=type(inner) is data.BatchSampler,
        )
        return epoch

    # Workers are forked in here, and so stay blind for good.
    @loop.around(data.DataLoader, "__iter__", blind=True)
    def iterate(self: Any) -> Observer:
        yield

    for name in ("__init__", "_reset"):

        @loop.around(LoaderIterator, name)
        def start(self: Any, loader: Any, *args: Any, **kwargs: Any) -> Observer:
            if not isinstance((yield), Failed):
                begin(self, loop.history.site("built", loader))

    @loop.around(LoaderIterator, "_next_index")
    def order(self: Any) -> Observer:
        latest.draw = None
        indices = yield
        if isinstance(indices, Failed):
            return
        epoch = epochs.get(self) or begin(self, None)
        if latest.draw is not None or epoch.drawn is None or epoch.drawn.rate is None:
            rate, rows, drawn = latest.draw or (None, len(indices) if isinstance(indices, Sized) else 1, None)
            epoch.drawn = Sample(
                origin="loader",
                rows=rows,
                records=epoch.records,
                site=Stack(),
                epoch=epoch,
                rate=rate,
                drawn=drawn,
            )
        epoch.ordered.append(epoch.drawn)

    @loop.around(LoaderIterator, "__next__", blind=True)
    def deliver(self: Any) -> Observer:
        batch = yield
        epoch = epochs.get(self)
        loop.tape.clear()
        if epoch is None:
            return
        if isinstance(batch, Failed) and isinstance(batch.error, StopIteration):
            loop.samples.exhausted(epoch)
            latest.delivered = None
        if not epoch.ordered:
            return
        sample = epoch.ordered.popleft()
        if isinstance(batch, Failed):
            return
        sample.site, sample.escaped, latest.delivered = here(), _holds_more_than_tensors(batch), sample
        if sample.rate is not None and sample not in epoch.waiting and not sample.releases:
            epoch.waiting.append(sample)
        for tensor in tensors_in(batch):
            # A batch that is a view must not label the rest of its dataset.
            if base_of(tensor) is not None:
                loop.flow.mark_only(tensor, frozenset([sample]))
            else:
                loop.flow.mark(tensor, frozenset([sample]), replace=True)


def _holds_more_than_tensors(value: Any) -> bool:
    if isinstance(value, Tensor):
        return False
    parts = children_of(value)
    return parts is None or any(map(_holds_more_than_tensors, parts.values()))
