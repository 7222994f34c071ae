"""One pass over all rows of a source, which can say where it stands if the source can."""

import io
import json
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa
from torch.utils.data import IterableDataset, get_worker_info

from fastbatch.common.passes import OUTER_PASS
from fastbatch.planning.cursor import State
from fastbatch.streams import upstream
from fastbatch.table.arrow import buffers_of, is_plain
from fastbatch.table.row_source import Row
from fastbatch.table.table import Table

# A source is asked for its state this often, since that takes as long as reading a row.
_ROWS_A_MARK = 64
# Our collators make the same batch of these, whether they are arrays or lists.
_OF_TOKENS = "input_ids", "attention_mask", "token_type_ids", "labels"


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
    """Reads a source from `place`, or else from its start. With `takes_arrays`, tokens may be arrays, not lists."""

    def __init__(
        self, source: Any, use: "Use", epoch: int, place: State | None = None, takes_arrays: bool = False
    ) -> None:
        use.claim(source)
        source, by_tables = at_epoch(source, epoch), False
        if upstream.is_streaming_dataset(source):
            use = Use(use.what)  # Another epoch gives a reader other shards, and those may be empty.
            by_tables = takes_arrays and _can_read_tables(source)
        if by_tables:
            source = upstream.later_by(source.with_format("arrow"), source.epoch)
        self._source, self._use, self._has_begun = source, use, False
        self._is_exact, self._is_listed = _has_exact_state(source), isinstance(source, (list, tuple))
        place = place or {"read": 0, "marked": 0, "mark": None}
        self._read, self._marked, self._mark = place["read"], place["marked"], place["mark"]
        if self._mark is not None:
            source.load_state_dict(json.loads(self._mark))
        self._rows = _rows_by_tables(source) if by_tables else iter(source)
        use.begin(None if self._rows is source else self._rows)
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
        """Says where it stands, or with `back=1` where it stood before its last row."""
        return {"read": self._read - back, "marked": self._marked, "mark": self._mark} if self._is_exact else None


def _has_exact_state(source: object) -> bool:
    if upstream.is_streaming_dataset(source):
        return upstream.has_exact_state(source)
    has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    return isinstance(source, (list, tuple)) or (has_state and getattr(source, "is_exact_as_a_source", True))


def _can_read_tables(dataset: Any) -> bool:
    """Whether it has stored tables with no values that must be decoded, as images are."""
    features = dataset.features
    return upstream.has_stored_tables(dataset) and features is not None and all(map(is_plain, features.values()))


def _rows_by_tables(dataset: Any) -> Iterator[Row]:
    """Reads whole Arrow tables, which is many times as fast. The dataset's state is exact between two of them."""
    for table in dataset.iter(_ROWS_A_MARK):
        names = table.column_names
        for row in zip(*map(_values, names, table.columns), strict=True):
            yield dict(zip(names, row, strict=True))


def _values(name: str, chunks: pa.ChunkedArray) -> list[object]:
    """Gives tokens as arrays, and all else as Python's values."""
    column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    tokens, ends = (name in _OF_TOKENS and buffers_of(column)) or (None, None)
    if tokens is None or ends is None or tokens.dtype.kind == "f":
        return list(column.to_pylist())
    # A copy, so that a row which waits in the buffer holds on to this table, and not to its whole file.
    ids = tokens[ends[0] : ends[-1]].copy()
    return [ids[start:end] for start, end in pairwise((ends - ends[0]).tolist())]


def rows_of_producer(source: Iterable[Row]) -> Iterable[Row]:
    """A data frame would give its columns, and a reader its batches. Any other source is left as it is."""
    if not hasattr(source, "__arrow_c_stream__"):
        return source
    if hasattr(source, "__len__"):
        return Table(source)
    return (row for batch in pa.RecordBatchReader.from_stream(source) for row in Table(batch))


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
    """Counts the loader's workers, also where an outer stream hides them."""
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

    def claim(self, source: object) -> None:
        # A forked worker would also move an open file on, unknown to its parent.
        most_workers = 0 if isinstance(source, io.IOBase) else 1
        if is_single_use(source) and (self.has_begun or workers_in_all() > most_workers):
            raise self._refusal("is a generator, iterator or open file")
        self.has_begun = True

    def begin(self, rows: Iterator[Row] | None) -> None:
        if rows is not None and rows is self._rows and not isinstance(rows, io.IOBase):
            raise self._refusal("hands out the same iterator each time")
        self._rows = rows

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
