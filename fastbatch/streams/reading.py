"""One pass over all rows of a source, which can say where it stands if the source can."""

import io
import json
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from fastbatch.common.passes import OUTER_PASS
from fastbatch.planning.cursor import State
from fastbatch.streams import upstream
from fastbatch.streams.arrow_rows import can_read_tables, in_arrow_format, rows_by_tables
from fastbatch.table.row_source import Row

# A source is asked for its state this often, since that takes as long as reading a row.
_ROWS_A_MARK = 64


class Pass(Iterator[Row]):
    """A pass that never uses its source's state, unless it is a subclass."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = iter(rows)

    def __next__(self) -> Row:
        return next(self._rows)

    def place(self) -> State | None:
        """What another pass can start from. None if the source has no exact state."""
        return None


class Reading(Pass):
    """It starts at `place`, or else at the first row. With `takes_arrays`, tokens may be arrays instead of lists."""

    def __init__(self, source: Any, use: "Use", place: State | None = None, takes_arrays: bool = False) -> None:
        # Another epoch gives a reader other shards of a streaming dataset, and those may be empty.
        self._use = Use(use.what) if upstream.is_streaming_dataset(source) else use
        by_tables = takes_arrays and can_read_tables(source)
        source = in_arrow_format(source) if by_tables else source
        self._source, self._is_listed = source, isinstance(source, (list, tuple))
        self._is_exact = has_exact_state(source)
        self._read, self._marked, self._mark = (place[name] if place else none for name, none in _START.items())
        self._has_begun = False
        if self._mark is not None:
            source.load_state_dict(json.loads(self._mark))
        self._rows = rows_by_tables(source, _ROWS_A_MARK) if by_tables else iter(source)
        self._use.begin(None if self._rows is source else self._rows)
        deque(islice(self._rows, self._read - self._marked), 0)

    def __next__(self) -> Row:
        if not self._read % _ROWS_A_MARK and self._is_exact and not self._is_listed and self._has_begun:
            try:
                self._mark, self._marked = json.dumps(self._source.state_dict()), self._read
            except (TypeError, ValueError):
                self._is_exact = False
        if self._has_begun:
            row = next(self._rows)
        else:
            row, self._has_begun = next(self._rows) if self._read else self._use.first_row(self._rows), True
        self._read += 1
        return row

    def place(self, back: int = 0) -> State | None:
        """With `back=1`, before the row that it gave last."""
        return {"read": self._read - back, "marked": self._marked, "mark": self._mark} if self._is_exact else None


_START: State = {"read": 0, "marked": 0, "mark": None}


def has_exact_state(source: object) -> bool:
    if upstream.is_streaming_dataset(source):
        return upstream.has_exact_state(source)
    has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    return isinstance(source, (list, tuple)) or (has_state and getattr(source, "is_exact_as_a_source", True))


def at_epoch(source: Iterable[Row], epoch: int) -> Iterable[Row]:
    """The source, told the epoch if it wants to know."""
    if upstream.is_streaming_dataset(source):
        source = upstream.later_by(source, 0 if upstream.picks_rows_by_place(source) else epoch)
    elif hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    return source


def worker_turn() -> tuple[int, int]:
    """This worker's number and the number of workers; (0, 1) outside a worker."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def workers_in_all() -> int:
    """Also those that an outer stream hides."""
    outer, info = OUTER_PASS.get(), get_worker_info()
    return outer[1] if outer else 0 if info is None else info.num_workers


def is_single_use(source: object) -> bool:
    return isinstance(source, Iterator) and not isinstance(source, IterableDataset)


class Use:
    """A source's passes so far, each of which must start its rows anew. `what` names it in errors."""

    def __init__(self, what: str) -> None:
        self.what, self.has_begun, self._had_rows = what, False, False
        self._rows: Iterator[Row] | None = None

    def __getstate__(self) -> State:
        return vars(self) | {"_rows": None}

    def check(self, source: object) -> None:
        # A forked worker would also move an open file on, unknown to its parent.
        most_workers = 0 if isinstance(source, io.IOBase) else 1
        if is_single_use(source) and (self.has_begun or workers_in_all() > most_workers):
            raise self._refusal("is a generator, iterator or open file")

    def begin(self, rows: Iterator[Row] | None) -> None:
        if rows is not None and rows is self._rows and not isinstance(rows, io.IOBase):
            raise self._refusal("hands out the same iterator each time")
        self._rows, self.has_begun = rows, True

    def first_row(self, rows: Iterator[Row]) -> Row:
        for row in islice(rows, 1):
            self._had_rows = True
            return row
        if self._had_rows:
            raise self._refusal("gave rows before, and now gives none. It is used up")
        raise StopIteration

    def _refusal(self, finding: str) -> ValueError:
        return ValueError(
            f"{self.what} {finding}, and can be read only once, by one process. "
            "For several epochs or workers, pass an object whose __iter__ starts the rows anew."
        )
