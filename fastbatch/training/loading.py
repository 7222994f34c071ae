"""Loading the batches of one rank, so that exactly one party deals the rows."""

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from fastbatch._core.arguments import Array
from fastbatch._core.plans import stream_key
from fastbatch._core.randomness import seed_all
from fastbatch._core.telling import warn
from fastbatch.collators.masking import Masker
from fastbatch.planning.cost import padding_of
from fastbatch.planning.planner import Planner
from fastbatch.planning.steps import SplitPlanner
from fastbatch.samplers.base import PlannedSampler
from fastbatch.table.media import MEDIA
from fastbatch.table.ragged import row_number
from fastbatch.table.row_source import Collate, Row, RowSource
from fastbatch.table.sources import ReadRows, pruned, rows_at, source_of
from fastbatch.training.agreement import capacity_of
from fastbatch.training.placing import placed
from fastbatch.training.steps import MicroBatches

Loader = DataLoader[Row]


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def check_indexed(data: object, collator: object, name: str) -> None:
    if not callable(collator):
        raise TypeError(f"collator must be callable, such as fb.Collator(tokenizer), not {type(collator).__name__}.")
    if isinstance(data, Mapping):
        raise TypeError(f"{name} takes rows, not a dict. Pass one split of it, or fb.Table(columns).")
    if is_stream(data):
        raise TypeError(f"{name} needs rows that can be indexed, not {type(data).__name__}. See fb.BatchStream.")


class Draw(list[int]):
    """The rows of what a loop takes for one batch, the cuts between its micro-batches, and a key for its masks."""

    def __init__(self, parts: Iterable[list[int]] = (), key: int = 0) -> None:
        self.cuts, self.key = [0], key
        for part in parts:
            self.extend(part)
            self.cuts.append(len(self))


class TrainingDraws:
    """One rank's batches, in steps of `accumulated` draws. A split step keeps that number, however it is cut.

    With `joins`, a draw is one batch, and not its micro-batches.
    """

    def __init__(self, planner: Planner, rank: int, accumulated: int, joins: bool = False) -> None:
        self._rank, self._joins = rank, joins
        self.plan_by(planner)
        # For each step of a split plan, its draws.
        self._step_draws = np.ones(0, np.int64)
        if isinstance(planner, SplitPlanner):
            if (micro_batches := planner.spec.micro_batches) % accumulated:
                raise ValueError(
                    f"The sampler's micro_batches={micro_batches} is no multiple of gradient_accumulation_steps="
                    f'{accumulated}, so its steps are not the trainer\'s. Use attach(trainer, strategy="split").'
                )
            self._step_draws = -(-accumulated * planner.step_batches // micro_batches)

    def plan_by(self, planner: Planner) -> None:
        """A later planner must have the steps of the first."""
        self.planner, self.sampler = planner, PlannedSampler(planner, self._rank)

    def ranks_have_equal_rows(self) -> bool:
        rows = np.diff(self.sampler.plan(0).offsets).reshape(-1, self.planner.world_size)
        is_by_chance = isinstance(self.planner, SplitPlanner) or getattr(self.planner.spec, "max_tokens", None)
        return not is_by_chance and bool((rows == rows[:, :1]).all())

    def __len__(self) -> int:
        return int(self._step_draws.sum()) or len(self.sampler)

    def __iter__(self) -> Iterator[Draw]:
        batches = iter(self.sampler)
        key = stream_key(self.planner.spec.seed, batches.coming_epoch, self._rank)
        for number, count in enumerate(self._batches_per_draw(batches.coming_epoch)):
            parts = list(islice(batches, count))
            yield Draw([list(chain(*parts))] if self._joins else parts, stream_key(key, number))

    def _batches_per_draw(self, epoch: int) -> Iterable[int]:
        if not isinstance(self.planner, SplitPlanner):
            return repeat(1, len(self))
        pieces, draws = self.planner.step_pieces(self.sampler.plan(epoch)), self._step_draws
        place = np.arange(draws.sum()) - np.repeat(draws.cumsum() - draws, draws)
        return map(int, (np.repeat(pieces, draws) + place) // np.repeat(draws, draws))


def token_tensors(batch: object, is_seq2seq: bool) -> dict[str, Array | torch.Tensor]:
    """What counts against a budget: the ids, and a decoder's labels or else its own ids."""
    items = batch.items() if isinstance(batch, Mapping) else ()
    tensors = {name: value for name, value in items if getattr(value, "ndim", 0) > 1}
    ids = {name: value for name, value in tensors.items() if str(name).endswith("input_ids")}
    if ids and is_seq2seq and "labels" in tensors:
        return {name: value for name, value in ids.items() if name != "decoder_input_ids"} | {
            "labels": tensors["labels"]
        }
    return ids


@dataclass
class Collating:
    """A collator that is given only the `wanted` columns, if any are named. Each draw seeds the `masker` in it.

    It warns once of a batch that has more tokens than the `budget`.
    """

    collate: Collate
    wanted: Container[str] | None = None
    masker: Masker | None = None
    is_seq2seq: bool = False
    budget: float | None = None
    # What the collator reads or makes, and the model does not take.
    removed: Collection[str] = ()
    # Whether each draw seeds a worker's global generators, so that any random collator or transform resumes exactly.
    seeds_workers: bool = False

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
        if self.budget is not None:
            self._check_budget(batch, self.budget)
        return batch

    def _check_budget(self, batch: Any, budget: float) -> None:
        tensors = token_tensors(batch, self.is_seq2seq)
        if (tokens := sum(math.prod(own.shape) for own in tensors.values())) > budget:
            self.budget = None
            if not any(name in batch for name in MEDIA):  # Its budget may be in seconds.
                warn(
                    f"a batch has {tokens:,} tokens in {' and '.join(tensors)}, more than max_tokens. The "
                    "collator makes rows longer than the lengths that were planned with. Give column= a function that "
                    "counts all that it emits, or lower max_tokens. A run resumed from plan version 1 counts one part."
                )

    def _collated_draw(self, drawn: Any) -> object:
        key, parts = drawn
        if self.masker is not None:
            self.masker.seek(key)
        return self._collated(parts[0]) if len(parts) == 1 else MicroBatches(map(self._collated, parts))

    def _rows_of(self, dataset: object) -> "_DrawnRows":
        source = source_of(dataset)
        return _DrawnRows(source if self.wanted is None else source.select(self.wanted), self.seeds_workers)

    def loader(self, dataset: object, draws: Iterable[Draw], **options: Any) -> "PlacingLoader":
        """The options are those of `DataLoader`."""
        return PlacingLoader(self._rows_of(dataset), batch_sampler=draws, collate_fn=self._collated_draw, **options)

    def batches(self, dataset: object, draws: Iterable[Draw], workers: int = 0, pins: bool = False) -> Iterator[Any]:
        """One pass. It goes through `DataLoader` only for workers."""
        if workers:
            generator = torch.Generator()  # Not training's, which it would move.
            options = {"num_workers": workers, "pin_memory": pins, "generator": generator}
            return (batch for batch in self.loader(dataset, draws, **options))
        return map(self._collated_draw, map(self._rows_of(dataset).__getitems__, draws))


def as_it_is(batch: Row) -> Row:
    """For a loader of finished batches, whose default would make tensors of their arrays."""
    return batch


class PlacingLoader(DataLoader[Row]):
    """With a `device`, it moves its batches there, as the loaders do that a trainer's callbacks are written for."""

    device: torch.device | None = None

    def __iter__(self) -> Any:
        batches = super().__iter__()
        return batches if self.device is None else placed(batches, self.device)


class _DrawnRows(Dataset[Row]):
    def __init__(self, source: RowSource, seeds_workers: bool) -> None:
        self._source, self._seeds_workers = source, seeds_workers

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Row:
        return rows_at(self._source, [row_number(index, len(self))])[0]

    def __getitems__(self, draw: Draw) -> tuple[int, list[Sequence[Row]]]:
        if self._seeds_workers and get_worker_info() is not None:
            seed_all(draw.key)
        return draw.key, [rows_at(self._source, draw[start:end]) for start, end in pairwise(draw.cuts)]
