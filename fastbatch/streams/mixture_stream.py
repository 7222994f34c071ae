"""Several streams as one, in chosen proportions."""

from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from functools import partial
from itertools import count
from typing import Literal

import numpy as np

from fastbatch._core.arguments import one_of, seed_number
from fastbatch._core.plans import MAX_MIXTURE, mix, stream_key
from fastbatch.mixing import shares
from fastbatch.planning.cursor import State
from fastbatch.streams.one_order import require_one_order
from fastbatch.streams.reading import Pass, Reading, Use, at_epoch, is_single_use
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
        self._sources = {name: sources[name] for name in self._weights}
        for name, source in self._sources.items():
            if isinstance(source, (str, Mapping)) or not (
                hasattr(source, "__iter__") or hasattr(source, "__getitem__")
            ):
                raise ValueError(f"source {name!r} must be an iterable of rows, not {type(source).__name__}.")
            if is_single_use(source) and stop != "first":
                raise ValueError(f'source {name!r} can be read only once. Pass a list or dataset, or stop="first".')
        super().__init__()
        self._uses = {name: Use(f"source {name!r}") for name in self._sources}

    def identity(self) -> State:
        weights = [[str(name), float(weight)] for name, weight in self._weights.items()]
        return {"weights": weights, "stop": self._stop, "seed": self._seed}

    def cursor(self, epoch: int, turn: tuple[int, int]) -> CheckedRows:
        for name, source in self._sources.items() if turn[1] > 1 else ():
            require_one_order(source, f"source {name!r}")
        return CheckedRows(Share(partial(mixing, self, epoch), turn, self._seed, epoch))


def sources_of(stream: MixtureStream) -> Mapping[str, Iterable[Row]]:
    return stream._sources


def mixing(stream: MixtureStream, epoch: int, place: State | None) -> Pass:
    """All its rows."""
    for name, rows in stream._sources.items():
        stream._uses[name].check(rows)
    sources = {name: (rows, stream._uses[name]) for name, rows in stream._sources.items()}
    return _Mixing(sources, stream._weights, stream._stop, stream_key(stream._seed, epoch, "turns"), epoch, place)


class _Mixing(Pass):
    def __init__(
        self,
        sources: Mapping[str, tuple[Iterable[Row], Use]],
        weights: Mapping[str, Fraction],
        stop: str,
        key: int,
        epoch: int,
        place: State | None,
    ) -> None:
        places = place["sources"] if place else [None] * len(sources)
        self._every = [_Passes(*source, epoch, place) for source, place in zip(sources.values(), places, strict=True)]
        named = [(name, reader) for name, reader in zip(sources, self._every, strict=True) if not reader.is_empty]
        self._named, self._stop, self._given = named, stop, place["given"] if place else 0
        self._unfinished = sum(not reader.has_served_all for _, reader in named)
        self._turns = _turns([weights[name] for name, _ in named], key, self._given)

    def __next__(self) -> Row:
        if not self._named or (self._stop == "all" and not self._unfinished):
            raise StopIteration
        name, source = self._named[next(self._turns)]
        if source.coming is _END:
            if self._stop == "first":
                self._named = []
                raise StopIteration
            if not source.restart():
                raise ValueError(f"source {name!r} gave no rows on its second pass. It must be repeatable.")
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
        self._source, self._use, self._epoch, self._passes = source, use, epoch, place["passes"] - 1 if place else 0
        self.is_empty = not self.restart(place and place["place"]) and not (place and place["place"]["read"])

    @property
    def has_served_all(self) -> bool:
        return self.coming is _END or self._passes > 1

    def restart(self, place: State | None = None) -> bool:
        # A source that shuffles by epoch gets another for each pass.
        epoch = stream_key(self._epoch, self._passes) % 2**30 if self._passes else self._epoch
        self._passes += 1
        self._rows = Reading(at_epoch(self._source, epoch), self._use, place)
        self.coming = next(self._rows, _END)
        return self.coming is not _END

    def take(self) -> Row:
        row, self.coming = self.coming, next(self._rows, _END)
        return row

    def place(self) -> State | None:
        place = self._rows.place(back=self.coming is not _END)
        return place and {"passes": self._passes, "place": place}
