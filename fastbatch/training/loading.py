"""Loading the batches of one rank, so that exactly one party deals the rows."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fastbatch._core.plans import stream_key
from fastbatch.collators.labelling import Masker
from fastbatch.planning.batches import BatchPlanner
from fastbatch.planning.cost import padding_of
from fastbatch.planning.planner import Planner
from fastbatch.samplers.base import PlannedSampler
from fastbatch.table.ragged import row_number
from fastbatch.table.row_source import Collate, Row, RowSource
from fastbatch.table.sources import pruned, rows_at, source_of
from fastbatch.training.steps import MicroBatches

Loader = DataLoader[Row]


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


class Draw(list[int]):
    """The rows of what a loop takes for one batch, the cuts between its micro-batches, and a key for its masks."""

    def __init__(self, parts: Iterable[list[int]] = (), key: int = 0) -> None:
        self.cuts, self.key = [0], key
        for part in parts:
            self.extend(part)
            self.cuts.append(len(self))


class TrainingDraws:
    """One rank's batches, in steps of `accumulated` draws. A split step keeps that number, however it is cut."""

    def __init__(self, planner: Planner, rank: int, accumulated: int) -> None:
        self._rank = rank
        self.plan_by(planner)
        self._batches_per_draw = np.ones(len(self.sampler), np.int64)
        if isinstance(planner, BatchPlanner) and planner.spec.strategy == "split":
            if (micro_batches := planner.spec.micro_batches) % accumulated:
                raise ValueError(
                    f"The sampler's micro_batches={micro_batches} is no multiple of gradient_accumulation_steps="
                    f'{accumulated}, so its steps are not the trainer\'s. Use attach(trainer, strategy="split").'
                )
            draws = -(-accumulated * planner.step_batches // micro_batches)
            place = np.arange(draws.sum()) - np.repeat(draws.cumsum() - draws, draws)
            self._batches_per_draw = (np.repeat(planner.step_pieces, draws) + place) // np.repeat(draws, draws)

    def plan_by(self, planner: Planner) -> None:
        """A later planner must have the steps of the first."""
        self.planner, self.sampler = planner, PlannedSampler(planner, self._rank)

    def __len__(self) -> int:
        return len(self._batches_per_draw)

    def __iter__(self) -> Iterator[Draw]:
        batches = iter(self.sampler)
        key = stream_key(self.planner.spec.seed, batches.coming_epoch, self._rank)
        for number, count in enumerate(map(int, self._batches_per_draw)):
            yield Draw(islice(batches, count), stream_key(key, number))


@dataclass
class Collating:
    """A collator that is given only the `wanted` columns, if any are named. Each draw seeds the `masker` in it."""

    collate: Collate
    wanted: Container[str] | None = None
    masker: Masker | None = None

    def __post_init__(self) -> None:
        self.pad_to_multiple_of = padding_of(self.collate).multiple

    def __call__(self, rows: list[Row]) -> Any:
        return self._collated(pruned(rows, self.wanted))

    def _collated(self, rows: Any) -> object:
        batch = self.collate(rows)
        if self.wanted is not None and "pixel_mask" not in self.wanted and isinstance(batch, dict):
            batch.pop("pixel_mask", None)
        return batch

    def _collated_draw(self, drawn: Any) -> object:
        key, parts = drawn
        if self.masker is not None:
            self.masker.seek(key)
        return self._collated(parts[0]) if len(parts) == 1 else MicroBatches(map(self._collated, parts))

    def loader(self, dataset: object, draws: Iterable[Draw], **options: Any) -> Loader:
        """The options are those of `DataLoader`."""
        source = source_of(dataset) if self.wanted is None else source_of(dataset).select(self.wanted)
        return DataLoader(_DrawnRows(source), batch_sampler=draws, collate_fn=self._collated_draw, **options)


class _DrawnRows(Dataset[Row]):
    def __init__(self, source: RowSource) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Row:
        return rows_at(self._source, [row_number(index, len(self))])[0]

    def __getitems__(self, draw: Draw) -> tuple[int, list[Sequence[Row]]]:
        return draw.key, [rows_at(self._source, draw[start:end]) for start, end in pairwise(draw.cuts)]
