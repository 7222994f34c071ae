"""From row numbers to collated batches, in this process or in workers."""

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from fastbatch._core.arguments import require_type
from fastbatch.collators.masking import Masker
from fastbatch.common.log import warn
from fastbatch.common.randomness import seed_all
from fastbatch.planning.cost import padding_of
from fastbatch.table.media import MEDIA
from fastbatch.table.ragged import row_number
from fastbatch.table.row_source import Collate, Row, RowSource
from fastbatch.table.sources import ReadRows, pruned, rows_at, source_of
from fastbatch.table.table import Table
from fastbatch.training.device import on_device
from fastbatch.training.planning import capacity_of
from fastbatch.training.tokens import token_tensors
from fastbatch.training.weights import MicroBatches


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def indexed_rows(data: object, collator: object, name: str) -> object:
    """A dict of columns, such as a tokenizer gives, becomes a table."""
    require_type(callable(collator), "collator", "callable, such as fb.Collator(tokenizer)", collator)
    if is_stream(data):
        raise TypeError(f"{name} needs rows that can be indexed, not {type(data).__name__}. See fb.BatchStream.")
    return Table(data) if isinstance(data, Mapping) else data


class BatchIndices(list[int]):
    """The rows of what a loop takes for one batch, the cuts between its micro-batches, and a key for its masks."""

    def __init__(self, parts: Iterable[list[int]] = (), key: int = 0) -> None:
        self.cuts, self.key = [0], key
        for part in parts:
            self.extend(part)
            self.cuts.append(len(self))


@dataclass
class Collation:
    """A collator that is given only the `wanted` columns, if any are named. Each batch seeds the `masker` in it.

    It warns once of a batch that has more tokens than the `budget`.
    """

    collate: Collate
    wanted: Container[str] | None = None
    masker: Masker | None = None
    is_seq2seq: bool = False
    budget: float | None = None
    # What the collator reads or makes, and the model does not take.
    removed: Collection[str] = ()
    # Whether each batch seeds a worker's global generators, so that any random collator or transform resumes exactly.
    seeds_workers: bool = False
    # As in `Conventions`. Short clips get that width from their batch-mates, until they are grouped by length.
    least_sound: tuple[str, int] | None = None

    def __post_init__(self) -> None:
        self.pad_to_multiple_of = padding_of(self.collate).multiple
        self.capacity = capacity_of(self.collate)

    def __call__(self, rows: list[Row]) -> Any:
        kept = pruned(rows, self.wanted)
        if isinstance(rows, ReadRows):  # A stream's, which know their place.
            rows[:] = kept
        return self._collated(rows if isinstance(rows, ReadRows) else kept)

    def _collated(self, rows: Any) -> object:
        batch = self.collate(rows)
        for name in self.removed if isinstance(batch, dict) else ():
            batch.pop(name, None)
        if self.least_sound is not None and isinstance(batch, MutableMapping):
            _widen(batch, *self.least_sound)
        if self.budget is not None:
            self._check_budget(batch, self.budget)
        return batch

    def _check_budget(self, batch: Any, budget: float) -> None:
        tensors = token_tensors(batch, self.is_seq2seq)
        if (tokens := sum(math.prod(tensor.shape) for tensor in tensors.values())) > budget:
            self.budget = None
            if not any(name in batch for name in MEDIA):  # Its budget may be in seconds.
                warn(
                    f"a batch has {tokens:,} tokens in {' and '.join(tensors)}, more than max_tokens. Its rows are "
                    "longer than those that were planned with. If the collator lengthens them, give column= a function "
                    "that counts all that it emits, or lower max_tokens. Do not move rows in their dataset during a "
                    "run. A run resumed from plan version 1 counts one part."
                )

    def _collate_fn(self, fetched: Any) -> object:
        key, parts = fetched
        if self.masker is not None:
            self.masker.seek(key)
        return self._collated(parts[0]) if len(parts) == 1 else MicroBatches(map(self._collated, parts))

    def _rows_of(self, dataset: object) -> "_BatchedRows":
        source = source_of(dataset)
        return _BatchedRows(source if self.wanted is None else source.select(self.wanted), self.seeds_workers)

    def loader(self, dataset: object, batch_sampler: Iterable[BatchIndices], **options: Any) -> "DeviceLoader":
        """The options are those of `DataLoader`."""
        return DeviceLoader(self._rows_of(dataset), batch_sampler=batch_sampler, collate_fn=self._collate_fn, **options)

    def batches(
        self, dataset: object, batch_sampler: Iterable[BatchIndices], workers: int = 0, pins: bool = False
    ) -> Iterator[Any]:
        """One pass. It goes through `DataLoader` only for workers."""
        if workers:
            generator = torch.Generator()  # Not training's, which it would move.
            options = {"num_workers": workers, "pin_memory": pins, "generator": generator}
            return (batch for batch in self.loader(dataset, batch_sampler, **options))
        return map(self._collate_fn, map(self._rows_of(dataset).__getitems__, batch_sampler))


def _widen(batch: MutableMapping[str, Any], column: str, least: int) -> None:
    """Pads that column and its mask along time, as a longer row in the batch would have."""
    for name in (column, "attention_mask") if column in batch else ():
        if isinstance(values := batch.get(name), torch.Tensor) and values.ndim > 1 and values.shape[1] < least:
            filler = values.new_zeros(len(values), least - values.shape[1], *values.shape[2:])
            batch[name] = torch.cat([values, filler], 1)


def as_it_is(batch: Row) -> Row:
    """For a loader of finished batches, whose default would make tensors of their arrays."""
    return batch


class DeviceLoader(DataLoader[Row]):
    """With a `device`, it moves its batches there, as the loaders do that a trainer's callbacks are written for."""

    device: torch.device | None = None

    def __iter__(self) -> Any:
        batches = super().__iter__()
        return batches if self.device is None else on_device(batches, self.device)


class _BatchedRows(Dataset[Row]):
    def __init__(self, source: RowSource, seeds_workers: bool) -> None:
        self._source, self._seeds_workers = source, seeds_workers

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Row:
        return rows_at(self._source, [row_number(index, len(self))])[0]

    def __getitems__(self, indices: BatchIndices) -> tuple[int, list[Sequence[Row]]]:
        if self._seeds_workers and get_worker_info() is not None:
            seed_all(indices.key)
        return indices.key, [rows_at(self._source, indices[start:end]) for start, end in pairwise(indices.cuts)]


source_of.register(_BatchedRows, lambda rows: rows._source)
