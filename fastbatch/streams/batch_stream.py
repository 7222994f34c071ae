"""Length grouping for datasets that can only be iterated."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from fastbatch._core.arguments import Array, rank_among, whole_number
from fastbatch._core.passes import SharedEpoch
from fastbatch._core.plans import stream_key
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import padding_of
from fastbatch.planning.cursor import Cursor, State
from fastbatch.planning.sizes import as_sizes
from fastbatch.streams.mixture_stream import MixtureStream, share_of, sources_of
from fastbatch.streams.share import BLOCK_ROWS, Share, at_epoch, check_first_use, worker_turn
from fastbatch.streams.upstream import is_streaming_dataset, split_of
from fastbatch.table.lengths import Measure, Unseen, sizes_of_rows
from fastbatch.table.row_source import Collate, Row, row_length


class Groups(Cursor[list[Row]]):
    """Its state names the buffered rows by their numbers, and does not hold them."""

    def __init__(self, share: Share, spec: BatchSpec, buffer_size: int, column: Measure | Unseen) -> None:
        self._share, self._spec, self._buffer_size, self._column = share, spec, buffer_size, column
        self._held: dict[int, Row] = {}
        self._batches: deque[list[int]] = deque()
        self._turn, self._more = 0, True

    def state_dict(self) -> State:
        held = {"held": [*self._held], "batches": [*self._batches], "turn": self._turn, "more": self._more}
        return self._share.state_dict() | held

    def load_state_dict(self, state: State) -> None:
        self._share.load_state_dict({"taken": 0})
        wanted = set(state["held"])
        self._held = {number: row for number, row in islice(self._share, state["taken"]) if number in wanted}
        self._batches, self._turn, self._more = deque(state["batches"]), state["turn"], state["more"]

    def __next__(self) -> list[Row]:
        if not self._batches and self._more:
            self._held.update(islice(self._share, self._buffer_size - len(self._held)))
            numbers, self._more = [*self._held], len(self._held) == self._buffer_size
            # While more rows come, a random remainder waits for them instead of making a short batch.
            spec, sizes = self._measured()
            plan = replace(spec, drop_last=self._more).planner(sizes).plan(self._turn)
            self._batches.extend([numbers[i] for i in batch.tolist()] for batch in plan)
            self._turn += 1
        if not self._batches:
            raise StopIteration
        return [self._held.pop(number) for number in self._batches.popleft()]

    def _measured(self) -> tuple[BatchSpec, Array]:
        spec, rows = self._spec, self._held.items()
        if spec.version == 1 and isinstance(self._column, str):  # It did not count a row's choices.
            given = np.array([row_length(row, self._column, number) for number, row in rows])
        elif (given := sizes_of_rows(rows, self._column)).dtype.kind == "f":  # The collator does not round seconds.
            spec = replace(spec, pad_to_multiple_of=None)
        sizes, limit = as_sizes(given), spec.max_tokens
        if limit is not None and len(too_long := np.flatnonzero(spec.cost.of_rows(sizes) > limit)):
            number, length = [*self._held][too_long[0]], sizes[too_long[0]].sum()
            column = "" if callable(self._column) else f"column {self._column!r}, "
            raise ValueError(
                f"{column}row {number} of the stream has {length:,} tokens, which do not fit "
                f"max_tokens={limit:,}. Raise max_tokens, or cut or filter such rows."
            )
        return spec, sizes


class BatchStream(IterableDataset[Any]):
    """Finished batches of like length from an iterable of rows, for `DataLoader(batch_size=None)`.

    Each worker on each rank takes its own share of the rows, and groups `buffer_size` of them at a time.
    On a finite stream, ranks may get different numbers of batches.
    """

    def __init__(
        self,
        iterable: Iterable[Row],
        collator: Collate,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        buffer_size: int = 4096,
        column: Measure | Unseen = "input_ids",
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if not callable(collator):
            raise TypeError(
                f"collator must be callable, such as fb.Collator(tokenizer), not {type(collator).__name__}."
            )
        self._rank, self._world_size = rank_among(rank, world_size)
        self._source = iterable if self._world_size == 1 else _split_by_rank(iterable, self._rank, self._world_size)
        self._spec = BatchSpec(batch_size, max_tokens, pad_to_multiple_of=padding_of(collator).multiple, seed=seed)
        self._buffer_size = whole_number("buffer_size, which must hold a batch,", buffer_size, batch_size or 1)
        self._collator, self._column, self._epoch, self._used = collator, column, SharedEpoch(), False

    def __setstate__(self, state: State) -> None:
        if "_options" in state:  # Pickled by the first release.
            state["_spec"] = BatchSpec(**state.pop("_options"), seed=state.pop("_seed"), version=1)
        vars(self).update(state)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch, also in workers. Without it, each pass moves on by one."""
        self._epoch.set(epoch)

    def __iter__(self) -> Iterator[Any]:
        return (self._collator(rows) for rows in self._groups(self._epoch.begin_pass()))

    def _groups(self, epoch: int) -> Groups:
        (worker, workers), source, seed = worker_turn(), self._source, self._spec.seed
        # Ranks take turns first, so that their shares differ by one row at most.
        turn = worker * self._world_size + self._rank, workers * self._world_size
        rows, block = partial(self._rows, epoch), min(BLOCK_ROWS, self._buffer_size)
        if isinstance(source, MixtureStream):
            share = share_of(source, epoch, turn)
        elif not is_streaming_dataset(source):
            share = Share(rows, turn, seed, epoch, block)
        elif source.num_shards > 1:  # It gives each worker its own shards.
            share = Share(rows, (0, 1), None, epoch, block)
        else:  # It is split by rank already.
            share = Share(rows, (worker, workers), seed, epoch, block)
        spec = replace(self._spec, seed=stream_key(seed, epoch, turn[0]))
        return Groups(share, spec, self._buffer_size, self._column)

    def _rows(self, epoch: int) -> Iterable[Row]:
        check_first_use(self._source, "The source", self._used)
        self._used = True
        return at_epoch(self._source, epoch)


def layout_of(stream: BatchStream) -> tuple[int, int, int]:
    """Its rank, its number of ranks, and the size of its buffer."""
    return stream._rank, stream._world_size, stream._buffer_size


def at_version(stream: BatchStream, version: int) -> BatchStream:
    """The stream with the batches of that version of plans."""
    twin = copy.copy(stream)
    twin._spec = replace(stream._spec, version=version)
    return stream if version == stream._spec.version else twin


def _split_by_rank(source: Iterable[Row], rank: int, world_size: int) -> Iterable[Row]:
    parts = sources_of(source) if isinstance(source, MixtureStream) else {}
    for name, part in parts.items():
        if split_of(part):
            raise ValueError(
                f"source {name!r} is already split by node, and a second split would lose rows. Remove that."
            )
    if (done := split_of(source)) and done != (rank, world_size):
        raise ValueError(
            f"The dataset is already split for rank {done[0]} of {done[1]}, and this is rank "
            f"{rank} of {world_size}. Remove split_dataset_by_node: a second split would lose rows."
        )
    if is_streaming_dataset(source) and not done:
        from datasets.distributed import split_dataset_by_node

        source = split_dataset_by_node(source, rank, world_size)
    return source
