"""A share's rows in batches, a buffer at a time: which rows make batches now, and which wait for more."""

import re
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from operator import itemgetter

import numpy as np

from fastbatch._core.arguments import Array
from fastbatch._core.plans import stream_key
from fastbatch.common.log import logger, warn
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import across
from fastbatch.planning.cursor import Cursor, State
from fastbatch.planning.packs import quick_packs
from fastbatch.planning.planner import permutation
from fastbatch.planning.sizes import as_sizes
from fastbatch.streams.share import Share, rewind
from fastbatch.table.columns import is_sequence
from fastbatch.table.contents import Contents, changed_columns, contents_of, spread_over
from fastbatch.table.lengths import Measure, Unseen, sizes_of_rows
from fastbatch.table.row_source import Row, row_length
from fastbatch.table.sources import IndexedSource, ReadRows

# A row's number in the share, and that of a piece of it.
Name = tuple[int, int]
_CHECKED_ROWS = 128
# A pack with more room than this waits for the next rows, once.
_ROOM_WORTH_WAITING = 0.02
_TOO_LONG = "fastbatch: %s of this reader's %s rows were too long, and were %s."


@dataclass(frozen=True)
class Batching:
    """With a `capacity`, the spec's batch size counts packs. The `ranks` have the same buffers, and plan together."""

    spec: BatchSpec
    capacity: int | None = None
    ranks: int = 1

    @property
    def keeps_order(self) -> bool:
        return self.spec.strategy != "uniform" and self.capacity is None and self.spec.max_tokens is None

    def too_long(self, sizes: Array) -> Array:
        """Flags the rows that fit no batch."""
        if self.capacity is not None:
            return across(sizes) > self.capacity
        return self.spec.cost.of_rows(sizes) > (self.spec.max_tokens or np.inf)

    def batches(self, sizes: Array, waited: int, turn: int, more: bool) -> list[list[int]]:
        """Makes the batches of all ranks. The first `waited` rows were left over from the turn before."""
        key = stream_key(self.spec.seed, turn)
        if self.capacity is not None:
            packs = self._packed(sizes, self.capacity, waited, key, more)
        elif self.keeps_order:
            size = self.spec.batch_size or 1
            end = len(sizes) - len(sizes) % size * more
            packs = [[*range(start, min(start + size, end))] for start in range(0, end, size)]
        else:  # While more rows come, a random remainder waits for them instead of making a short batch.
            packs = [batch.tolist() for batch in replace(self.spec, drop_last=more).planner(sizes).plan(turn)]
        return packs if self.ranks == 1 else self._in_steps(packs, sizes, key, more)

    def _packed(self, sizes: Array, capacity: int, waited: int, key: int, more: bool) -> list[list[int]]:
        packs, size = quick_packs(sizes, capacity, key) if len(sizes) else [], self.spec.batch_size or 1
        if more and len(packs) > size:
            lengths = across(sizes).tolist()
            room = [0 if min(pack) < waited else capacity - sum(map(lengths.__getitem__, pack)) for pack in packs]
            poor = min(sum(left > _ROOM_WORTH_WAITING * capacity for left in room), len(packs) // 2)
            kept = max((len(packs) - poor) // size, 1) * size
            packs = [packs[i] for i in sorted(sorted(range(len(packs)), key=room.__getitem__)[:kept])]
        return [[*chain(*packs[start : start + size])] for start in range(0, len(packs), size)]

    def _in_steps(self, batches: list[list[int]], sizes: Array, key: int, more: bool) -> list[list[int]]:
        """Gives each rank equally many. A step's worth waits, so that the last turn has rows enough to share out."""
        if more and len(batches) >= self.ranks:
            oldest_first = sorted(batches, key=min)
            batches = oldest_first[: max(len(batches) // self.ranks - 1, 1) * self.ranks]
        while len(batches) % self.ranks and len(largest := max(batches, key=len)) > 1:
            at = batches.index(largest)
            batches[at : at + 1] = largest[: len(largest) // 2], largest[len(largest) // 2 :]
        whole = len(batches) - len(batches) % self.ranks
        if self.keeps_order or self.capacity is not None:
            return batches[:whole] if more and whole else batches
        widths = self.spec.cost.of_rows(sizes)
        alike = sorted(batches[:whole], key=lambda rows: len(rows) * np.max(widths[rows]))
        steps = permutation(whole // self.ranks, key).tolist()
        mixed = [batch for step in steps for batch in alike[step * self.ranks : (step + 1) * self.ranks]]
        return mixed if more and whole else mixed + batches[whole:]


class Groups(Cursor[list[Row]]):
    """Yields batches of rows. Its state names the rows before the buffer's last filling, and the batches since."""

    def __init__(
        self, share: Share, batching: Batching, buffer_size: int, column: Measure | Unseen, too_long: str, rank: int = 0
    ) -> None:
        self._share, self.batching, self._buffer_size = share, batching, buffer_size
        self._column, self._too_long, self._rank = column, too_long, rank
        self._held: dict[Name, Row] = {}
        # Where the share stood before each filling that still has rows here.
        self._marks: list[State] = []
        self._batches: list[list[Row]] = []
        self._counts: Counter[str] = Counter()
        self.fillings, self._done, self._more = 0, 0, True
        self._before: State = {}
        self._buffer: list[Row] = []
        # Of a sample of the buffer.
        self.contents: Contents = {}

    def state_dict(self) -> State:
        counts = self._counts
        return {"before": self._before, "done": self._done, "dropped": counts["dropped"], "cut": counts["cut"]}

    def load_state_dict(self, state: State) -> None:
        if not (before := state["before"]):
            return
        rewind(partial(self._fills_as, before), before["marks"])
        self._done = state["done"]

    def _fills_as(self, before: State, marks: list[State]) -> bool:
        self._share.load_state_dict(marks[0])
        names, first = {(row, piece) for row, piece in before["held"]}, marks[0]["taken"]
        waiting = {row for row, _ in names}
        read = enumerate(islice(self._share, marks[-1]["taken"] - first), first)
        held = self._fitted({(number, 0): row for number, row in read if number in waiting})
        self._held, self._marks = {name: row for name, row in held.items() if name in names}, marks[:-1]
        self.fillings, self._counts = before["turn"], Counter(before["counts"])
        self._fill()
        if "contents" not in before:  # An earlier release's, which has a digest of the lengths and of two rows.
            return bool(before["digest"] == zlib.crc32(self._sizes.tobytes(), _digest_of(self._ends)))
        return before["lengths"] == self._before["lengths"] and not changed_columns(before["contents"], self.contents)

    def __next__(self) -> list[Row]:
        while self._done >= len(self._batches):
            if not self._more:
                for what, count in self._counts.items():
                    logger.warning(_TOO_LONG, count, self._share.taken, what)
                raise StopIteration
            self._fill()
        self._done += 1
        if self.batching.spec.version == 1:
            return self._batches[self._done - 1]
        rows = ReadRows(self._batches[self._done - 1])
        rows.source = IndexedSource(self._buffer)
        rows.place = self.batching.spec.seed, self._rank, self.fillings, self._done
        return rows

    def _fill(self) -> None:
        share, held = self._share, self._held
        oldest, self._marks = min(held, default=(share.taken,))[0], [*self._marks, share.state_dict()]
        while len(self._marks) > 1 and self._marks[1]["taken"] <= oldest:
            self._marks = self._marks[1:]
        before = {"marks": self._marks, "held": [*map(list, held)], "turn": self.fillings, "counts": dict(self._counts)}
        wanted, first, waited = max(self._buffer_size - len(held), 0), share.taken, len(held)
        new = {(number, 0): row for number, row in enumerate(islice(share, wanted), first)}
        self._more, self._ends = len(new) == wanted, [*new.values()][:: max(len(new) - 1, 1)]
        held |= new
        batching, sizes = self._measured(held)
        if batching.too_long(sizes).any():
            held = self._held = self._fitted(held)
            batching, sizes = self._measured(held)
        names, self._buffer = [*held], [*held.values()]
        batches = batching.batches(sizes, waited, self.fillings, self._more) if len(sizes) else []
        every = [[held.pop(names[i]) for i in batch] for batch in batches]
        if len(every) % batching.ranks:
            warn(
                "the ranks get unequally many batches, as too few rows are left to share out. In a plain DDP loop, "
                "use model.join(), or a batch size above 1 and a larger buffer_size."
            )
        self._batches, self._done, self.fillings = every[self._rank :: batching.ranks], 0, self.fillings + 1
        self._sizes, self.contents = sizes, contents_of(spread_over(self._buffer, _CHECKED_ROWS))
        self._before = before | {"lengths": zlib.crc32(sizes.tobytes()), "contents": self.contents}

    def _measured(self, held: dict[Name, Row]) -> tuple[Batching, Array]:
        batching, column = self.batching, self._column
        if batching.keeps_order or not held:
            return batching, np.zeros(len(held), np.int32)
        numbers = self._share.number_of(np.fromiter(map(itemgetter(0), held), np.int64, len(held)))
        rows = [*zip(numbers.tolist(), held.values(), strict=True)]
        if batching.spec.version == 1 and isinstance(column, str):  # It did not count a row's choices.
            given = np.array([row_length(row, column, number) for number, row in rows])
        elif (given := sizes_of_rows(rows, column)).dtype.kind == "f":  # The collator does not round seconds.
            batching = replace(batching, spec=replace(batching.spec, pad_to_multiple_of=None))
        return batching, as_sizes(given)

    def _fitted(self, held: dict[Name, Row]) -> dict[Name, Row]:
        """Refuses, drops or cuts the rows that are too long."""
        batching, sizes = self._measured(held)
        limit, fitted = batching.capacity or batching.spec.max_tokens or 0, {}
        for (name, row), size, is_over in zip(held.items(), sizes.tolist(), batching.too_long(sizes), strict=True):
            if not is_over:
                fitted[name] = row
                continue
            width = limit if batching.capacity else limit - limit % (batching.spec.pad_to_multiple_of or 1)
            pieces = _pieces(row, size, width) if self._too_long == "split" and type(size) is int and width else []
            if not pieces and self._too_long != "drop":
                raise self._refusal(name[0], np.sum(size), "capacity" if batching.capacity else "max_tokens", limit)
            fitted |= {(name[0], piece): value for piece, value in enumerate(pieces)}
            if not self._counts:
                logger.warning("fastbatch: a row of the stream is too long, and is %s.", "cut" if pieces else "dropped")
            self._counts["cut" if pieces else "dropped"] += 1
        return fitted

    def _refusal(self, number: int, length: float, option: str, limit: int) -> ValueError:
        column = "" if callable(self._column) else f"column {self._column!r}, "
        remedy = 'pass too_long="drop" or "split"'
        if self._too_long == "split":
            remedy = 'pass too_long="drop": only a row of one sequence of tokens can be cut'
        return ValueError(
            f"{column}row {self._share.number_of(number)} of the stream has {length:,} tokens, which do not fit "
            f"{option}={limit:,}. Raise {option}, or {remedy}."
        )


def _pieces(row: Row, length: int, width: int) -> list[Row]:
    """Cuts all columns that are as long as the row, and repeats the others. There are no pieces if none is."""
    starts = range(0, length, width)
    if not isinstance(row, Mapping):
        return [row[start : start + width] for start in starts] if is_sequence(row) and len(row) == length else []
    along = [name for name, value in row.items() if is_sequence(value) and len(value) == length]
    return [{**row, **{name: row[name][start : start + width] for name in along}} for start in starts if along]


def _digest_of(rows: list[Row]) -> int:
    listed = [{name: _listed(value) for name, value in row.items()} if type(row) is dict else row for row in rows]
    return zlib.crc32(re.sub("0x[0-9a-f]+", "", ascii(listed)).encode())


def _listed(value: object) -> object:
    is_tokens = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
    return np.asarray(value).tolist() if is_tokens else value
