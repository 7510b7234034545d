"""Reads the records that were drawn, and delivers them as physical batches."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from dpcheck_engine._core.batch import Batch
from dpcheck_engine.data import collation
from dpcheck_engine.mechanism.keystream import Keys, Stream, secret_torch_seed
from dpcheck_engine.mechanism.sampling import poisson_sample
from dpcheck_engine.mechanism.settings import Settings

_SPOT_CHECKED = 16


class Records:
    """A dataset with the way to collate it."""

    def __init__(self, dataset: Any, settings: Settings) -> None:
        if (
            isinstance(dataset, (DataLoader, IterableDataset, str))
            or (isinstance(dataset, Mapping) and 0 not in dataset)
            or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))
        ):
            raise TypeError(
                f"dataset must have a length and be indexed from 0, which a {type(dataset).__name__} is not: "
                "each step draws its own sample. Pass the records themselves, such as `loader.dataset`."
            )
        if hasattr(dataset, "iloc") and hasattr(dataset, "columns"):
            raise TypeError(
                f"dataset is a {type(dataset).__name__}, whose index selects columns and not records. "
                'Pass `dataset.to_dict("records")`.'
            )
        self.dataset, self.size = dataset, len(dataset)
        if settings.batch_size > self.size:
            raise ValueError(
                f"batch_size={settings.batch_size} is larger than the dataset's {self.size} records"
            )
        self._collate_fn = settings.collate_fn
        self.promised = settings.collate_is_per_sample and settings.collate_fn is not None

    def read(self, indices: Sequence[int]) -> list[Batch]:
        """Return batches that hold these records between them, each batch of one shape."""
        if not indices:
            return []
        if self._collate_fn is None and type(self.dataset) is TensorDataset:
            index = torch.tensor(indices, device="cpu")
            return [Batch(tuple(t.index_select(0, index.to(t.device)) for t in self.dataset.tensors))]
        # Never `__getitems__`: a dataset's batched transform can pad one record to another's length.
        return self.collate([self.record(index) for index in indices])

    def record(self, index: int) -> Any:
        return collation.own_copy(self.dataset[index])

    def collate(self, records: list[Any]) -> list[Batch]:
        if self._collate_fn is None:
            return collation.collate_by_default(records)
        if self.promised:
            count = len(records)
            return [collation.with_rows(collation.own_copy(self._collate_fn(records)), count)]
        return collation.collate_singly(self._collate_fn, records)

    def spread(self, count: int) -> range:
        """Return up to `count` indices from all over the dataset, which may be sorted by length."""
        return range(0, self.size, -(-self.size // count))

    def spot_check(self) -> None:
        if self.promised and self._collate_fn is not None:
            collation.spot_check(self._collate_fn, [self.record(i) for i in self.spread(_SPOT_CHECKED)])


class _Task(NamedTuple):
    indices: list[int]
    ends_step: bool
    key: bytes


class _Work(Dataset[Any]):
    """What a worker process runs."""

    def __init__(self, records: Records) -> None:
        self._records = records

    def __getitem__(self, task: _Task) -> tuple[bytes, bool]:
        with secret_torch_seed(Stream(task.key), set()):
            batches = self._records.read(task.indices)
        # The loader's own queue takes a file descriptor for each tensor, and waits for ever for a result
        # that it could not send.
        collated = [batch.build(value for _, value in batch.fields) for batch in batches]
        return pickle.dumps(collated, pickle.HIGHEST_PROTOCOL), task.ends_step


class Draws:
    """Draws each step's sample from one rank's share of the records.

    Attributes:
        example: One collated record, whose fields, shapes and dtypes the penalty's template copies.
    """

    def __init__(self, records: Records, settings: Settings, keys: Keys, world_size: int) -> None:
        self._records, self._settings, self._keys = records, settings, keys
        self._share = range(keys.rank, records.size, world_size)
        self._limit = settings.max_physical_batch_size or records.size
        self._ahead: Iterator[tuple[bytes, bool]] | None = None
        record = records.dataset[0] if settings.public_record is None else settings.public_record
        (self.example,) = records.collate([collation.own_copy(record)])
        self._example_layout = collation.row_layout(self.example)

    def batches(self, step: int, device: torch.device) -> Iterator[Any]:
        """Yield one fresh sample, in batches of equal shapes and at most the physical size."""
        if len(self._records.dataset) != self._records.size:
            raise ValueError(
                f"the dataset had {self._records.size} records and now has {len(self._records.dataset)}, "
                "but the sample rate rests on its size"
            )
        waiting: dict[Hashable, list[Batch]] = {}
        for batch in self._from_workers(step) if self._settings.num_workers else self._from_here(step):
            key = collation.row_layout(batch)
            if self._records.promised and key != self._example_layout:
                raise ValueError(
                    f"collate_is_per_sample=True does not hold: {collation.difference(batch, self.example)} "
                    f"for other records. {collation.BROKEN_PROMISE}"
                )
            waiting.setdefault(key, []).append(batch)
            if sum(each.size for each in waiting[key]) >= self._limit:
                batch = collation.join(waiting.pop(key))
                if batch.size > self._limit:
                    waiting[key] = [collation.rows(batch, self._limit, batch.size)]
                    batch = collation.rows(batch, 0, self._limit)
                yield collation.on_device(batch, device)
        while waiting:
            yield collation.on_device(collation.join(waiting.popitem()[1]), device)

    def restart(self) -> None:
        """Drop what workers have read ahead, and the rest of a sample that a failed step left."""
        self._ahead = None

    def _from_here(self, step: int) -> Iterator[Batch]:
        indices = _sample(self._keys, step, self._share, self._settings.batch_size, self._records.size)
        for start in range(0, len(indices), self._limit):
            yield from self._records.read(indices[start : start + self._limit])

    def _from_workers(self, step: int) -> Iterator[Batch]:
        if self._ahead is None:
            tasks = _tasks(self._keys, step, self._share, self._settings, self._records.size)
            loader = DataLoader(
                _Work(self._records),
                batch_size=None,
                sampler=tasks,
                collate_fn=_unchanged,
                num_workers=self._settings.num_workers,
                generator=Stream(self._keys.key("workers", step)).generator(torch.device("cpu")),
            )
            self._ahead = iter(loader)
        ended = False
        while not ended:
            collated, ended = next(self._ahead)
            yield from map(Batch, pickle.loads(collated))


def _sample(keys: Keys, step: int, share: range, batch_size: int, dataset_size: int) -> list[int]:
    return poisson_sample(Stream(keys.key("sample", step)), share, batch_size, dataset_size)


def _tasks(keys: Keys, first_step: int, share: range, settings: Settings, size: int) -> Iterator[_Task]:
    """Cut every future step's sample into pieces, so that workers read ahead while a step computes."""
    for step in itertools.count(first_step):
        indices = _sample(keys, step, share, settings.batch_size, size)
        piece = min(-(-len(indices) // settings.num_workers), settings.max_physical_batch_size or size) or 1
        for start in range(0, len(indices) or 1, piece):
            ends_step = start + piece >= len(indices)
            yield _Task(indices[start : start + piece], ends_step, keys.key(f"task {start}", step))


def _unchanged(value: Any) -> Any:
    return value
