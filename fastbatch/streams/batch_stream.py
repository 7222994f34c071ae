"""Batches and packs from datasets that can only be iterated."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from fastbatch._core.arguments import one_of, rank_among, require_type, token_limit, whole_number
from fastbatch._core.packs import MAX_CAPACITY
from fastbatch._core.plans import stream_key
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import padding_of
from fastbatch.planning.cursor import State
from fastbatch.streams import upstream
from fastbatch.streams.groups import Batching, Groups
from fastbatch.streams.mixture_stream import Mixing, MixtureStream, sources_in
from fastbatch.streams.one_order import first_rows, require_one_order, require_same_on_ranks, require_seeds
from fastbatch.streams.reading import Pass, Reading, Use, rows_of_producer
from fastbatch.streams.resumable import Resumable
from fastbatch.streams.share import BLOCK_ROWS, Share
from fastbatch.table.contents import Contents
from fastbatch.table.lengths import Measure, Unseen
from fastbatch.table.row_source import Collate, Row

# With this many shards a reader, one shard more or less does not matter.
_MANY_SHARDS = 4
# A worker cannot tell which batches were handed out. A peek asks it for one more than DataLoader's prefetch_factor.
_ASKED_OF_A_WORKER_IN_A_PEEK = 5


class BatchStream(Resumable):
    """Finished batches from an iterable of rows, for `DataLoader(batch_size=None)`.

    It groups `buffer_size` rows at a time by length, or with a `capacity` into packs, of which a batch has
    `batch_size`. "random" and "unpadded" keep the rows' order instead. A row that does not fit is an "error", or is
    dropped ("drop") or cut into pieces ("split"). Workers and ranks together get each row once, and ranks get equally
    many batches.
    """

    _capacity: int | None = None
    # Whether each rank makes its own batches, of its own rows. It may then have fewer than the others.
    _ends_alone = False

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
        capacity: int | None = None,
        too_long: Literal["error", "drop", "split"] = "error",
        strategy: Literal["uniform", "random", "unpadded"] = "uniform",
    ) -> None:
        require_type(callable(collator), "collator", "callable, such as fb.Collator(tokenizer)", collator)
        self._rank, self._world_size = rank_among(rank, world_size)
        self._source = rows_of_producer(iterable)
        self._too_long = one_of("too_long", too_long, "error", "drop", "split")
        _check_ranks(iterable, self._rank, self._world_size)
        one_of("strategy", strategy, "uniform", "random", "unpadded")
        if capacity is not None:
            self._capacity, batch_size = token_limit("capacity", capacity, MAX_CAPACITY), batch_size or 1
            if max_tokens is not None or strategy != "uniform":
                raise ValueError("A stream with a capacity packs its rows, and takes no max_tokens and no strategy.")
            if (of_collator := getattr(collator, "capacity", None)) not in (None, capacity):
                raise ValueError(
                    f"The stream has capacity={capacity:,} and its collator {of_collator:,}. Give both the same."
                )
        self._spec = BatchSpec(
            batch_size, max_tokens, strategy, pad_to_multiple_of=padding_of(collator).multiple, seed=seed
        )
        self._buffer_size = whole_number("buffer_size, which must hold a batch,", buffer_size, batch_size or 1)
        self._collator, self._column, self._use = collator, column, Use("The source")
        super().__init__(self._world_size)
        if self._world_size > 1 or upstream.split_of(iterable):
            self.peek_items_in_a_worker = _ASKED_OF_A_WORKER_IN_A_PEEK
        # Workers cannot reach the other ranks, so this cannot wait for the first pass.
        if self.sync.has_peers:
            require_same_on_ranks(self.sync.name, first_rows_of(self))

    def check_pass(self, epoch: int, cursor: Groups, items: int) -> None:
        """Ranks that plan together have the same buffer, unless a source's own generator has moved on in one."""
        if cursor.batching.ranks > 1 and self.sync.has_peers:
            self.sync.require(epoch, items)
            if items == self.peek_items + 1:
                require_same_on_ranks(f"{self.sync.name}, epoch {epoch}, buffer {cursor.fillings}", cursor.contents)

    def identity(self) -> State:
        options = {"capacity": self._capacity, "too_long": self._too_long, "buffer_size": self._buffer_size}
        ranks = {"rank": self._rank, "world_size": self._world_size, "ends_alone": self._ends_alone}
        chosen = "batch_size", "max_tokens", "strategy", "pad_to_multiple_of", "seed", "version"
        return options | ranks | {name: getattr(self._spec, name) for name in chosen}

    def finished(self, rows: list[Row]) -> Any:
        return self._collator(rows)

    def cursor(self, epoch: int, turn: tuple[int, int]) -> Groups:
        source, (worker, workers), spec = self._source, turn, self._spec
        split = upstream.split_of(source)
        rank, ranks = split or (self._rank, self._world_size)
        together = 1 if self._ends_alone or split or spec.version == 1 else ranks
        # Ranks take turns first, so that their shares differ by one row at most.
        reader = turn if together > 1 else (worker * ranks + rank, workers * ranks)
        if spec.version == 1:
            share, reader = self._first_share(epoch, turn), (worker * self._world_size + self._rank, 0)
        else:
            share = self._share(upstream.later_by(source, 0, whole=True) if split else source, epoch, reader, together)
        batching = Batching(replace(spec, seed=stream_key(spec.seed, epoch, reader[0])), self._capacity, together)
        size = max(self._buffer_size, 2 * together * (spec.batch_size or 1)) if together > 1 else self._buffer_size
        return Groups(share, batching, size, self._column, self._too_long, rank % together)

    def _share(self, source: Any, epoch: int, turn: tuple[int, int], together: int) -> Share:
        (reader, readers), seed = turn, self._spec.seed
        if upstream.is_streaming_dataset(source) and (groups := _groups_of_shards(source, readers)) > 1:
            shard = source.shard(groups, (reader + epoch) % groups, contiguous=False)
            source, seed = upstream.later_by(shard, source.epoch), stream_key(seed, reader % groups)
            reader, readers = reader // groups, readers // groups
        if readers * together > 1 and not self._use.has_begun:
            require_one_order(sources_in(source))
        begin = partial(self._begin_reading, source, epoch)
        return Share(begin, (reader, readers), seed, epoch, min(BLOCK_ROWS, self._buffer_size))

    def _begin_reading(self, source: Iterable[Row], epoch: int, place: State | None) -> Pass:
        if isinstance(source, MixtureStream):
            self._use.claim(source)
            return Mixing(source, epoch, place)
        # The user's own code gets the lists that the source gives.
        collators = self._collator, getattr(self._collator, "collate", self._collator)
        is_ours = all(type(collator).__module__.startswith("fastbatch.") for collator in collators)
        return Reading(source, self._use, epoch, place, is_ours and not callable(self._column))

    def _first_share(self, epoch: int, turn: tuple[int, int]) -> Share:
        """Shares rows as plans of version 1 did, which left a streaming dataset to `datasets`."""
        source, (worker, workers), ranks = self._source, turn, self._world_size
        seed: int | None = self._spec.seed
        block, turn = min(BLOCK_ROWS, self._buffer_size), (worker * ranks + self._rank, workers * ranks)
        if isinstance(source, MixtureStream):
            seed, block = source.identity()["seed"], BLOCK_ROWS
        elif upstream.is_streaming_dataset(source):
            if ranks > 1 and not upstream.split_of(source):
                from datasets.distributed import split_dataset_by_node

                source = split_dataset_by_node(source, self._rank, ranks)
            turn, seed = ((0, 1), None) if source.num_shards > 1 else ((worker, workers), seed)
        return Share(lambda _: Pass(self._begin_reading(source, epoch, None)), turn, seed, epoch, block)


def layout_of(stream: BatchStream) -> tuple[int, int, int]:
    """Its rank, its number of ranks, and the size of its buffer."""
    return stream._rank, stream._world_size, stream._buffer_size


def collator_of(stream: BatchStream) -> Collate:
    return stream._collator


def first_rows_of(stream: BatchStream) -> Contents:
    """Digests the source's first rows, which ranks with the same source have in common."""
    source: Any = stream._source
    whole = upstream.later_by(source, 0, whole=True) if upstream.split_of(source) else source
    of_parts = [first_rows(part) for part in sources_in(whole).values()]
    # The parts of a mixture may have columns of one name.
    names = {name for contents in of_parts for name in contents}
    return {name: stream_key(*(contents.get(name, 0) for contents in of_parts)) for name in names}


def at_rank(stream: BatchStream, rank: int, world_size: int) -> BatchStream:
    """Copies the stream for another rank. The caller must check that its ranks have the same source."""
    _check_ranks(stream._source, rank, world_size)
    twin = copy.copy(stream)
    twin._rank, twin._world_size = rank, world_size
    return twin


def at_version(stream: BatchStream, version: int, ends_alone: bool = False) -> BatchStream:
    """The stream with the batches of that version of plans. `ends_alone` is for a loop that lets ranks end apart."""
    twin = copy.copy(stream)
    twin._spec, twin._ends_alone = replace(stream._spec, version=version), ends_alone
    return twin


def _groups_of_shards(dataset: Any, readers: int) -> int:
    """Into how many equal parts the shards go. The readers of a part all read it, and take its rows in turn."""
    shards = dataset.num_shards if upstream.can_be_read_by_shard(dataset) else 1
    fitting = (n for n in range(1, readers + 1) if not readers % n and (not shards % n or shards >= _MANY_SHARDS * n))
    return max(fitting) if shards else 1


def _check_ranks(source: Iterable[Row], rank: int, world_size: int) -> None:
    done = upstream.split_of(source)
    if done and world_size > 1 and done != (rank, world_size):
        raise ValueError(
            f"The dataset is already split for rank {done[0]} of {done[1]}, and this is rank "
            f"{rank} of {world_size}. Remove split_dataset_by_node: a second split would lose rows."
        )
    for what, part in sources_in(source).items() if world_size > 1 or (done and done[1] > 1) else ():
        require_seeds(part, what)
        if part is not source and upstream.split_of(part):
            raise ValueError(f"{what} is already split by node, and a second split would lose rows. Remove that.")
