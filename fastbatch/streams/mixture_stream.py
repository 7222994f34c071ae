"""Several streams as one, in chosen proportions."""

from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from functools import partial
from itertools import compress, count
from typing import Literal

import numpy as np

from fastbatch._core.arguments import one_of, seed_number
from fastbatch._core.plans import MAX_MIXTURE, mix, stream_key
from fastbatch.mixing import shares
from fastbatch.planning.cursor import State
from fastbatch.streams.one_order import Sources, require_one_order
from fastbatch.streams.reading import Pass, Reading, Use, is_single_use
from fastbatch.streams.resumable import Resumable
from fastbatch.streams.share import BLOCK_ROWS, CheckedRows, Share
from fastbatch.table.row_source import Row

_END = object()


class MixtureStream(Resumable):
    """Rows of named iterables, untouched, evenly interleaved in proportion to `weights`.

    With `stop="first"` it ends when a source is asked for a row that it does not have, so no row repeats.
    With "all" sources start again, and it ends once each has served all its rows. With "never" it has no end.
    Empty sources and those of weight 0 are left out. `seed` sets where in the interleaving it starts.
    """

    # Its items are rows, of which a peek through a DataLoader takes a batch.
    peek_items = BLOCK_ROWS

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
        self._sources = {f"source {name!r}": sources[name] for name in self._weights}
        for what, source in self._sources.items():
            if isinstance(source, (str, Mapping)) or not (
                hasattr(source, "__iter__") or hasattr(source, "__getitem__")
            ):
                raise ValueError(f"{what} must be an iterable of rows, not {type(source).__name__}.")
            if is_single_use(source) and stop != "first":
                raise ValueError(f'{what} can be read only once. Pass a list or dataset, or stop="first".')
        super().__init__()
        self._uses = {what: Use(what) for what in self._sources}

    def identity(self) -> State:
        weights = [[str(name), float(weight)] for name, weight in self._weights.items()]
        return {"weights": weights, "stop": self._stop, "seed": self._seed}

    def cursor(self, epoch: int, turn: tuple[int, int]) -> CheckedRows:
        if turn[1] > 1:
            require_one_order(self._sources)
        return CheckedRows(Share(partial(Mixing, self, epoch), turn, self._seed, epoch))


def sources_in(source: Iterable[Row]) -> Sources:
    """Returns a mixture's sources, or else the source itself."""
    return source._sources if isinstance(source, MixtureStream) else {"The source": source}


class Mixing(Pass):
    """A pass over all of a mixture's rows."""

    def __init__(self, stream: MixtureStream, epoch: int, place: State | None) -> None:
        self._stop, self._given = stream._stop, place["given"] if place else 0
        places = place["sources"] if place else [None] * len(stream._sources)
        self._every = [
            _Passes(source, stream._uses[what], epoch, place)
            for (what, source), place in zip(stream._sources.items(), places, strict=True)
        ]
        self._serving = [reader for reader in self._every if not reader.is_empty]
        self._unfinished = sum(not reader.has_served_all for reader in self._serving)
        weights = compress(stream._weights.values(), (not reader.is_empty for reader in self._every))
        self._turns = _turns([*weights], stream_key(stream._seed, epoch, "turns"), self._given)

    def __next__(self) -> Row:
        if not self._serving or (self._stop == "all" and not self._unfinished):
            raise StopIteration
        source = self._serving[next(self._turns)]
        if source.coming is _END:
            if self._stop == "first":
                self._serving = []
                raise StopIteration
            if not source.restart():
                raise ValueError(f"{source.use.what} gave no rows on its second pass. It must be repeatable.")
        had_served_all, row = source.has_served_all, source.take()
        self._unfinished -= source.has_served_all and not had_served_all
        self._given += 1
        return row

    def place(self) -> State | None:
        places = [reader.place() for reader in self._every]
        return None if None in places else {"given": self._given, "sources": places}


def _turns(weights: list[Fraction], key: int, given: int) -> Iterator[int]:
    """Whose turn it is, from a seeded place in the interleaving of an endless mixture."""
    period = MAX_MIXTURE - len(weights)
    draws = np.cumsum([0, *(max(n, 1) for n in shares.apportion(weights, period))])
    for start in count(key % period + given, BLOCK_ROWS):
        positions = np.arange(start, start + BLOCK_ROWS, dtype=np.int64) % draws[-1]
        yield from mix(draws, np.ones(len(weights), np.int64), key, positions)[0].tolist()


class _Passes:
    """Reads a source one row ahead, to know when it has served its last."""

    def __init__(self, source: Iterable[Row], use: Use, epoch: int, place: State | None) -> None:
        self._source, self.use, self._epoch, self._passes = source, use, epoch, place["passes"] - 1 if place else 0
        self.is_empty = not self.restart(place and place["place"]) and not (place and place["place"]["read"])

    @property
    def has_served_all(self) -> bool:
        return self.coming is _END or self._passes > 1

    def restart(self, place: State | None = None) -> bool:
        # A source that shuffles by epoch gets another for each pass.
        epoch = stream_key(self._epoch, self._passes) % 2**30 if self._passes else self._epoch
        self._passes += 1
        self._rows = Reading(self._source, self.use, epoch, place)
        self.coming = next(self._rows, _END)
        return self.coming is not _END

    def take(self) -> Row:
        row, self.coming = self.coming, next(self._rows, _END)
        return row

    def place(self) -> State | None:
        place = self._rows.place(back=self.coming is not _END)
        return place and {"passes": self._passes, "place": place}
