"""The sources of rows, and a batch of one that has not been read yet."""

from collections import UserList
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, singledispatch
from numbers import Real
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.cells import Cells, Chunks, locate_all
from fastbatch._core.lists import as_indices
from fastbatch.table import arrow
from fastbatch.table.columns import ALL_ROWS, Column, Fetched, has_choices, ragged_column
from fastbatch.table.media import transposed
from fastbatch.table.ragged import Ragged
from fastbatch.table.row_source import Columns, Row, RowSource, no_column, row_length

Data = TypeVar("Data")
# A row that is read may hold a decoded image.
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 32, 1 << 16


@singledispatch
def source_of(data: Any) -> RowSource:
    if arrow.is_dataset(data) and not arrow.has_transform(data):
        return ColumnSource(arrow.DatasetColumns(data), len(data))
    if not hasattr(data, "__len__"):
        remedy = "Pass Table(data)" if hasattr(data, "__arrow_c_stream__") else "Use BatchStream"
        raise TypeError(f"{type(data).__name__} has no len(), so its rows cannot be measured. {remedy}.")
    if hasattr(data, "iloc"):
        raise TypeError("pandas objects are indexed by label, not by row. Pass dict(frame), or a list.")
    return IndexedSource(data)


def register(kind: type[Data], own_source: Callable[[Data], RowSource]) -> None:
    """Names a class's source. A subclass that reads its rows in another way has them read that way."""
    source_of.register(kind, lambda data: own_source(data) if _reads_as(kind, data) else IndexedSource(data))


def _reads_as(kind: type, data: object) -> bool:
    return getattr(type(data), "__getitems__", None) is vars(kind).get("__getitems__")


class ColumnSource:
    def __init__(self, columns: Mapping[str, Column], size: int) -> None:
        self.columns, self.names, self._size = columns, list(columns), size

    @cached_property
    def _buffer_columns(self) -> dict[str, Chunks] | None:
        """If every column has them."""
        buffers = {name: column.chunks for name, column in self.columns.items() if column.chunks}
        return buffers if len(buffers) == len(self.names) else None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_buffer_columns"}

    def __len__(self) -> int:
        return self._size

    def sizes(self, column: str, indices: Int64s | None = None) -> Array:
        if not self._size:
            return np.zeros(0, np.int64)
        if column not in self.names:
            raise no_column(column, self.names, 0)
        sizes = self.columns[column].lengths(column, ALL_ROWS if indices is None else indices)
        if sizes is None:
            sizes = _stored_numbers(self.columns[column], column, indices)
        return _measured(self.select([column]), column, indices) if sizes is None else sizes

    def cells(self, indices: Int64s, numbers: Int64s) -> Columns:
        if self._buffer_columns is not None:
            return locate_all(self._buffer_columns, indices, numbers)
        fetched: Fetched = {}
        return {name: column.cells(indices, name, numbers, fetched) for name, column in self.columns.items()}

    def values(self, indices: Int64s) -> dict[str, list[object]]:
        fetched: Fetched = {}
        return {name: column.values(indices, fetched) for name, column in self.columns.items()}

    def rows(self, indices: Int64s) -> list[Row]:
        return [dict(zip(self.names, row, strict=True)) for row in zip(*self.values(indices).values(), strict=True)]

    def select(self, names: Container[str]) -> RowSource:
        columns = {name: self.columns[name] for name in self.names if name in names}
        if self._size and not columns:
            raise ValueError(
                f"The model takes none of the columns {self.names}. "
                "Tokenize the dataset, or pass remove_unused_columns=False."
            )
        return ColumnSource(columns, self._size)


class IndexedSource:
    """A list, a dataset with a transform, or a user's own class."""

    names = None

    def __init__(self, data: Any, wanted: Container[str] | None = None) -> None:
        self._data, self._wanted = data, wanted

    def __len__(self) -> int:
        return len(self._data)

    def sizes(self, column: str, indices: Int64s | None = None) -> Array:
        data = ragged_column(self._data) if isinstance(self._data, Ragged) else self._data
        if isinstance(data, Column):
            return ColumnSource({column: data}, len(data)).sizes(column, indices)
        return _measured(IndexedSource(data), column, indices)

    def cells(self, indices: Int64s, numbers: Int64s) -> Columns:
        return transposed(self.rows(indices), numbers)

    def rows(self, indices: Int64s) -> list[Row]:
        read = getattr(self._data, "__getitems__", None)
        return pruned(read(indices.tolist()) if read else [self._data[row] for row in indices.tolist()], self._wanted)

    def select(self, names: Container[str]) -> RowSource:
        return IndexedSource(self._data, names)


def pruned(rows: list[Row], wanted: Container[str] | None) -> list[Row]:
    if wanted is None:
        return rows
    return [{k: v for k, v in row.items() if k in wanted} if isinstance(row, Mapping) else row for row in rows]


def is_stored(source: RowSource) -> bool:
    """Whether it is known that no transform makes its rows."""
    return isinstance(source, ColumnSource) and all(column.is_stored for column in source.columns.values())


def numbered_rows(source: RowSource, indices: Int64s | None = None) -> Iterator[tuple[int, Row]]:
    """Those rows or all, with a progress bar if it takes long."""
    numbers = np.arange(len(source), dtype=np.int64) if indices is None else indices
    # A transform may pad the rows that it is given together.
    at_once = _ROWS_AT_ONCE if is_stored(source) else 1
    with tqdm(total=len(numbers), desc="Measuring rows", unit=" rows", delay=1, leave=False) as progress:
        for start in range(0, len(numbers), at_once):
            block = numbers[start : start + at_once]
            yield from zip(block.tolist(), source.rows(block), strict=True)
            progress.update(len(block))


def numbers_of(values: ArrayLike) -> Array:
    """int64, or float64 if any is a float or too large. Floats stay so, as they are seldom tokens."""
    numbers = np.asarray(values)
    is_whole = not numbers.size or (numbers.dtype.kind in "iu" and numbers.max() < 2**63)
    return numbers.astype(np.int64 if is_whole else np.float64, copy=False)


def _measured(source: RowSource, column: str, indices: Int64s | None) -> Array:
    return numbers_of([row_length(row, column, number) for number, row in numbered_rows(source, indices)])


def _stored_numbers(column: Column, name: str, indices: Int64s | None) -> Array | None:
    """A column of numbers from its buffers. None for any other, and where a number is no length."""
    rows, picked = np.arange(len(column), dtype=np.int64) if indices is None else indices, []
    if has_choices(name) or not len(rows) or not isinstance(column[int(rows[0])], Real):
        return None
    for block in np.split(rows, range(_NUMBERS_AT_ONCE, len(rows), _NUMBERS_AT_ONCE)):
        cells = column.cells(block, name, block, {})
        if not isinstance(cells, Cells) or not cells.scalar or cells.dtype.kind not in "iuf":
            return None
        picked.append(cells.flat(cells.dtype))
    numbers = np.concatenate(picked)
    return numbers_of(numbers) if 0 <= numbers.min() <= numbers.max() < np.inf else None


class Rows(UserList[Row]):
    """Our collators read its buffers. To any other code it is a list of rows, made when first looked at."""

    def __init__(self, source: RowSource, indices: Int64s, place: tuple[int, ...] | None = None) -> None:
        """`place` has a sampler's seed, epoch, rank and number of this batch, which its masks follow from."""
        self.source, self.indices, self.unread, self.place = source, indices, True, place

    @cached_property
    def data(self) -> list[Row]:  # type: ignore[override]
        self.unread = False
        return self.source.rows(self.indices)

    # tokenizer.pad insists on isinstance(rows, list). A real subclass would look empty to C code.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __len__(self) -> int:
        return len(self.indices if self.unread else self.data)

    def __copy__(self) -> list[Row]:  # type: ignore[override]
        return list(self.data)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return list, (self.data,)


class ReadRows(list[Row]):
    """Rows of a source that can only be read whole. It has the attributes of `Rows` that collators look for."""

    source: RowSource
    place: tuple[int, ...] | None = None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return list, (list(self),)


def rows_at(source: RowSource, indices: Iterable[int]) -> Sequence[Row]:
    """What `__getitems__` gives: unread where a collator could read their buffers."""
    chosen = as_indices(indices, len(source))
    if source.names is not None:
        return Rows(source, chosen, getattr(indices, "place", None))
    rows = ReadRows(source.rows(chosen))
    rows.source, rows.place = source, getattr(indices, "place", None)
    return rows
