"""Length grouping for datasets that can only be iterated."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

from torch.utils.data import IterableDataset

from fastbatch._core.arguments import rank_among, round_up, whole_number
from fastbatch._core.passes import SharedEpoch
from fastbatch._core.plans import stream_key
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import padding_of
from fastbatch.planning.cursor import State
from fastbatch.streams.mixture_stream import MixtureStream
from fastbatch.streams.share import read_share
from fastbatch.streams.sources import at_epoch, check_first_use, is_streaming_dataset, worker_share
from fastbatch.table.source import row_length

_BLOCK_ROWS = 256


class BatchStream(IterableDataset[Any]):
    """Finished batches of like length from an iterable of rows, for `DataLoader(batch_size=None)`.

    Each worker on each rank takes its own share of the rows, and groups `buffer_size` of them at a time.
    On a finite stream, ranks may get different numbers of batches.
    """

    def __init__(
        self,
        iterable: Iterable[Any],
        collator: Callable[[list[Any]], Any],
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        buffer_size: int = 4096,
        column: str = "input_ids",
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if not callable(collator):
            raise TypeError(
                f"collator must be callable, such as fb.Collator(tokenizer), not {type(collator).__name__}."
            )
        self._source, self._collator, self._column = iterable, collator, column
        self._rank, self._world_size = rank_among(rank, world_size)
        self._spec = BatchSpec(batch_size, max_tokens, pad_to_multiple_of=padding_of(collator).multiple, seed=seed)
        self._buffer_size = whole_number("buffer_size, which must hold a batch,", buffer_size, batch_size or 1)
        self._epoch = SharedEpoch()
        self._used = False
        if is_streaming_dataset(iterable):
            self._source = self._split_by_rank(iterable)
        elif isinstance(iterable, MixtureStream) and self._world_size > 1:
            for name, source in iterable._sources.items():
                if is_streaming_dataset(source) and getattr(source, "_distributed", None):
                    raise ValueError(
                        f"source {name!r} is already split by node, and a second split would lose rows. Remove that."
                    )

    def __setstate__(self, state: State) -> None:
        if "_options" in state:  # Pickled by the first release.
            state["_spec"] = BatchSpec(**state.pop("_options"), seed=state.pop("_seed"))
        vars(self).update(state)

    def _split_by_rank(self, dataset: Any) -> Any:
        from datasets.distributed import split_dataset_by_node

        done = dataset._distributed
        if self._world_size == 1 or (done and (done.rank, done.world_size) == (self._rank, self._world_size)):
            return dataset
        if done:
            raise ValueError(
                f"The dataset is already split for rank {done.rank} of {done.world_size}, and this is rank "
                f"{self._rank} of {self._world_size}. Remove split_dataset_by_node: a second split would lose rows."
            )
        return split_dataset_by_node(dataset, self._rank, self._world_size)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch, also in workers. Without it, each pass moves on by one."""
        self._epoch.set(epoch)

    def __iter__(self) -> Iterator[Any]:
        epoch = self._epoch.begin_pass()
        worker, workers = worker_share()
        # Ranks take turns first, so that their shares differ by one row at most.
        reader, readers = worker * self._world_size + self._rank, workers * self._world_size
        return self._batches(self._share(epoch, reader, readers), stream_key(self._spec.seed, epoch, reader))

    def _share(self, epoch: int, reader: int, readers: int) -> Iterator[tuple[int, Any]]:
        source: Any = self._source
        check_first_use(source, "The source", self._used)
        self._used = True
        if isinstance(source, MixtureStream):
            yield from zip(count(reader, readers), source._share(epoch, reader, readers))
        elif is_streaming_dataset(source) and source.num_shards > 1:
            yield from enumerate(at_epoch(source, epoch))  # It gives each worker its own shards.
        else:
            if is_streaming_dataset(source):  # It is split by rank already.
                reader, readers = worker_share()
            block_rows = min(_BLOCK_ROWS, self._buffer_size)
            yield from read_share(
                lambda: iter(at_epoch(source, epoch)), reader, readers, block_rows, self._spec.seed, epoch
            )

    def _batches(self, rows: Iterator[tuple[int, Any]], key: int) -> Iterator[Any]:
        held: list[tuple[Any, int]] = []
        for turn in count():
            held += [(row, self._length(row, number)) for number, row in islice(rows, self._buffer_size - len(held))]
            more = len(held) == self._buffer_size
            # While more rows come, a random remainder waits for them instead of making a short batch.
            plan = replace(self._spec, drop_last=more, seed=key).planner([length for _, length in held]).plan(turn)
            for batch in plan:
                yield self._collator([held[i][0] for i in batch.tolist()])
            if not more:
                return
            held = [held[i] for i in plan.dropped.tolist()]

    def _length(self, row: Any, number: int) -> int:
        length, limit = row_length(row, self._column, number), self._spec.max_tokens
        if limit is not None and round_up(length, self._spec.pad_to_multiple_of or 1) > limit:
            raise ValueError(
                f"column {self._column!r}, row {number} of the stream has {length:,} tokens, which do not fit "
                f"max_tokens={limit:,}. Raise max_tokens, or cut or filter such rows."
            )
        return length
