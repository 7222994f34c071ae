"""Several streams as one, in chosen proportions."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Literal

import numpy as np
from torch.utils.data import IterableDataset

from fastbatch._core.arguments import one_of, seed_number
from fastbatch._core.passes import SharedEpoch
from fastbatch._core.plans import MAX_MIXTURE, mix, stream_key
from fastbatch.mixing import shares
from fastbatch.streams.share import BLOCK_ROWS, Share, at_epoch, check_first_use, is_single_use, worker_turn
from fastbatch.table.row_source import Row

_END = object()


class MixtureStream(IterableDataset[Row]):
    """Rows of named iterables, untouched, evenly interleaved in proportion to `weights`.

    With `stop="first"` it ends when a source is asked for a row that it does not have, so no row repeats.
    With "all" sources start again, and it ends once each has served all its rows. With "never" it has no end.
    Empty sources and those of weight 0 are left out. `seed` sets where in the interleaving it starts.
    """

    def __init__(
        self,
        sources: Mapping[str, Iterable[Row]],
        weights: Mapping[str, float],
        *,
        stop: Literal["first", "all", "never"] = "first",
        seed: int = 0,
    ) -> None:
        shares.check_sources(sources)
        self._stop = one_of("stop", stop, "first", "all", "never")
        self._seed = seed_number(seed)
        named = zip(sources, shares.named_weights(weights, list(sources)), strict=True)
        self._weights = {name: weight for name, weight in named if weight}
        self._sources = {name: sources[name] for name in self._weights}
        for name, source in self._sources.items():
            if isinstance(source, (str, Mapping)) or not (
                hasattr(source, "__iter__") or hasattr(source, "__getitem__")
            ):
                raise ValueError(f"source {name!r} must be an iterable of rows, not {type(source).__name__}.")
            if is_single_use(source) and stop != "first":
                raise ValueError(f'source {name!r} can be read only once. Pass a list or dataset, or stop="first".')
        self._epoch, self._used = SharedEpoch(), False

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch, also in workers. Without it, each pass moves on by one."""
        self._epoch.set(epoch)

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in share_of(self, self._epoch.begin_pass(), worker_turn()))

    def _mixed(self, epoch: int) -> Iterator[Row]:
        for name, rows in self._sources.items():
            check_first_use(rows, f"source {name!r}", self._used)
        self._used = True
        every = {name: _Passes(source, epoch) for name, source in self._sources.items()}
        names = [name for name, source in every.items() if source.coming is not _END]
        if not names:
            return
        sources = [every[name] for name in names]
        unfinished = set(range(len(names)))
        for turn in self._turns(names, epoch):
            source = sources[turn]
            if source.coming is _END and (self._stop == "first" or not source.restart()):
                if self._stop == "first":
                    return
                raise ValueError(f"source {names[turn]!r} gave no rows on its second pass. It must be repeatable.")
            yield source.take()
            if source.coming is _END:
                unfinished.discard(turn)
                if self._stop == "all" and not unfinished:
                    return

    def _turns(self, names: list[str], epoch: int) -> Iterator[int]:
        """Whose turn it is, from a seeded place in the interleaving of an endless mixture."""
        period = MAX_MIXTURE - len(names)
        draws = np.cumsum([0, *(max(n, 1) for n in shares.apportion([self._weights[name] for name in names], period))])
        key = stream_key(self._seed, epoch, "turns")
        for start in count(key % period, BLOCK_ROWS):
            positions = np.arange(start, start + BLOCK_ROWS, dtype=np.int64) % draws[-1]
            yield from mix(draws, np.ones(len(names), np.int64), key, positions)[0].tolist()


def share_of(stream: MixtureStream, epoch: int, turn: tuple[int, int]) -> Share:
    return Share(lambda: stream._mixed(epoch), turn, stream._seed, epoch)


def sources_of(stream: MixtureStream) -> Mapping[str, Iterable[Row]]:
    return stream._sources


class _Passes:
    """Reads a source one row ahead, to know when it has served its last."""

    def __init__(self, source: Iterable[Row], epoch: int) -> None:
        self._source, self._epoch, self._passes = source, epoch, 0
        self.restart()

    def restart(self) -> bool:
        # A source that shuffles by epoch gets another for each pass.
        epoch = stream_key(self._epoch, self._passes) % 2**30 if self._passes else self._epoch
        self._passes += 1
        self._rows = iter(at_epoch(self._source, epoch))
        self.coming = next(self._rows, _END)
        return self.coming is not _END

    def take(self) -> Row:
        row, self.coming = self.coming, next(self._rows, _END)
        return row
