"""The kinds of column that a table is made of."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from fastbatch._core.arguments import Array, DType, Int64s
from fastbatch._core.buffers import as_array, check_offsets
from fastbatch._core.cells import Cells, Chunks, as_lists, merge_cells
from fastbatch._core.lists import rank_of, read_scalars, read_sequences
from fastbatch.table.ragged import Ragged, row_number
from fastbatch.table.reopening import by_path, reduced

# What one read of a table has fetched from datasets, so that a random transform runs once for all its columns.
Fetched = dict[tuple[int, bytes], Any]
ALL_ROWS = slice(None)
BLOCK_ROWS = 1024
# Looking a row up costs about as much as going through this many in order.
_FEW = 16


def blocks(rows: int, size: int = BLOCK_ROWS) -> Iterator[Int64s]:
    return (np.arange(start, min(start + size, rows), dtype=np.int64) for start in range(0, rows, size))


def locate_rows(starts: Int64s, indices: Int64s) -> Iterator[tuple[int, int]]:
    """Gives each row's chunk and its number there. `starts` has each chunk's first row."""
    chunks = np.searchsorted(starts, indices, side="right") - 1
    return zip(chunks.tolist(), (indices - starts[chunks]).tolist(), strict=True)


def is_sequence(value: object) -> bool:
    """A list, a tuple, or an array or tensor with an axis."""
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def has_items(value: object) -> bool:
    """Anything with a length, but for text, dicts and arrays of no axes."""
    return hasattr(value, "__len__") and not isinstance(value, (str, bytes, Mapping)) and getattr(value, "ndim", 1) != 0


def is_indexed(data: object) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def has_choices(name: str) -> bool:
    """Whether a list of lists in this column is a row's choices, so that the row is as long as the longest."""
    return name.endswith("input_ids")


def compact(flat: Array) -> Array:
    """int64 values in 32 bits where they all fit."""
    fits = flat.dtype == np.int64 and flat.size and -(2**31) <= flat.min() <= flat.max() < 2**31
    return flat.astype(np.int32) if fits else flat


class Column(Sequence[Any]):
    """A lazy, read-only sequence of one column's values. Methods trust the indices they are given."""

    size: int
    # How to open the column again. A column that has this pickles as that, not as its data.
    origin: tuple[Callable[..., "Column"], tuple[Any, ...]] | None = None
    # The buffers, for a column of numbers or of flat sequences of numbers.
    chunks: Chunks | None = None
    # Whether a row's value is the same whichever rows are read with it.
    is_stored = True

    @abstractmethod
    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        """Those rows as Python objects."""

    def cells(self, indices: Int64s, name: str, rows: Int64s, fetched: Fetched) -> Cells | list[Any]:
        """Those rows for a collator: `Cells` over the buffers if there are any, else a list."""
        return self.chunks.locate(indices, name, rows) if self.chunks else self.values(indices, fetched)

    def lengths(self, name: str, indices: Int64s | slice) -> Int64s | None:
        """Returns the lengths of those rows, or None if that would take reading them."""
        return None

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.values(np.arange(*index.indices(self.size), dtype=np.int64), {})
        return self.values(np.array([row_number(index, self.size)], np.int64), {})[0]

    def __iter__(self) -> Iterator[Any]:
        return (value for block in blocks(self.size) for value in self.values(block, {}))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self[:], dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (list, Column)) and self[:] == other[:]

    def __copy__(self) -> "Column":
        return self

    def __repr__(self) -> str:
        return f"Column({self.size:,} rows)"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return reduced(*self.origin) if self.origin else super().__reduce_ex__(protocol)


class BufferColumn(Column):
    """Numbers, or lists of them, in (values, offsets) pairs. Without offsets a row is an entry or a line of values."""

    chunks: Chunks

    def __init__(self, parts: list[tuple[Array, Array | None]]) -> None:
        self.parts = parts
        self.chunks = Chunks(parts)
        self.size = sum(len(values) if offsets is None else len(offsets) - 1 for values, offsets in parts)
        self._pickled = [(by_path(values), by_path(offsets)) for values, offsets in parts]

    def __reduce__(self) -> Any:
        return reduced(BufferColumn, ([_own_values(*part) for part in self._pickled],))

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        return as_lists(self.chunks.locate(indices, None, indices))

    def lengths(self, name: str, indices: Int64s | slice) -> Int64s | None:
        if not isinstance(indices, slice) and len(indices) * _FEW <= self.size:
            cells = self.chunks.locate(indices, name, indices)
            return None if cells.scalar else cells.lengths()
        lengths, start = np.empty(self.size, np.int64), 0
        for values, offsets in self.parts:
            if offsets is None and values.ndim == 1:
                return None
            end = start + (len(values) if offsets is None else len(offsets) - 1)
            if offsets is None:
                lengths[start:end] = values.shape[1]
            else:
                check_offsets(offsets, len(values), f"column {name!r}", start)
                np.subtract(offsets[1:], offsets[:-1], out=lengths[start:end])
            start = end
        return lengths[indices]


def _own_values(values: Any, offsets: Any) -> tuple[Any, Any]:
    """Cuts off the values outside the offsets, so that slices of one array do not each pickle all of it."""
    if isinstance(values, np.ndarray) and isinstance(offsets, np.ndarray) and offsets[-1] - offsets[0] < len(values):
        return values[offsets[0] : offsets[-1]], offsets - offsets[0]
    return values, offsets


class ObjectColumn(Column):
    """Anything that can be indexed by row: a list, or an array or tensor whose first axis is the rows."""

    def __init__(self, items: Any) -> None:
        self.items, self.size = items, len(items)
        self.origin = ObjectColumn, (by_path(items),)
        if getattr(items, "ndim", None) == 2 and rank_of([items]) == 2:
            self.chunks = Chunks([(as_array(items), None)])

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        return [self.items[row] for row in indices.tolist()]

    def lengths(self, name: str, indices: Int64s | slice) -> Int64s | None:
        axes = getattr(self.items, "ndim", 0)
        by_first_axis = axes == 2 or (axes > 2 and not has_choices(name))
        return np.full(self.size, self.items.shape[1])[indices] if by_first_axis else None


class Reordered(Column):
    """Row i is row `row_map[i]` of another column."""

    def __init__(self, column: Column, row_map: Int64s) -> None:
        self.column, self.row_map, self.size = column, row_map, len(row_map)
        self.is_stored = column.is_stored

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        return self.column.values(self.row_map[indices], fetched)

    def cells(self, indices: Int64s, name: str, rows: Int64s, fetched: Fetched) -> Cells | list[Any]:
        return self.column.cells(self.row_map[indices], name, rows, fetched)

    def lengths(self, name: str, indices: Int64s | slice) -> Int64s | None:
        return self.column.lengths(name, self.row_map[indices])


class Windows(Reordered):
    """Row i is up to `width` values, from `starts[i]` on, of row `row_map[i]` of another column."""

    def __init__(self, column: Column, row_map: Int64s, starts: Int64s, width: int) -> None:
        super().__init__(column, row_map)
        self.starts, self.width = starts, width

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        # Slicing the buffers spares turning a whole document into a list for each of its windows.
        if is_buffers(self) and isinstance(cells := self.cells(indices, "", indices, {}), Cells):
            return as_lists(cells)
        if not self.is_stored:  # Its transform has run for another column, on these very rows.
            return self._sliced(super().values(indices, fetched), indices)
        rows, places = np.unique(self.row_map[indices], return_inverse=True)
        whole = self.column.values(rows, fetched)
        return self._sliced([whole[place] for place in places.tolist()], indices)

    def cells(self, indices: Int64s, name: str, rows: Int64s, fetched: Fetched) -> Cells | list[Any]:
        whole, starts = super().cells(indices, name, rows, fetched), self.starts[indices]
        return whole.window(starts, self.width) if isinstance(whole, Cells) else self._sliced(whole, indices)

    def _sliced(self, whole: list[Any], indices: Int64s) -> list[Any]:
        return [row[start : start + self.width] for row, start in zip(whole, self.starts[indices], strict=True)]

    def lengths(self, name: str, indices: Int64s | slice) -> Int64s | None:
        lengths = super().lengths(name, indices)
        return None if lengths is None else np.minimum(lengths - self.starts[indices], self.width)


def joined_column(columns: list[Column]) -> Column:
    buffers = [part for column in columns if isinstance(column, BufferColumn) for part in column.parts]
    are_numbers = {offsets is None and values.ndim == 1 for values, offsets in buffers}
    are_buffers = all(isinstance(column, BufferColumn) for column in columns) and len(are_numbers) == 1
    column = BufferColumn(buffers) if are_buffers else _Joined(columns)
    column.origin = joined_column, (columns,)  # Each part may pickle as its path.
    return column


class _Joined(Column):
    def __init__(self, columns: list[Column]) -> None:
        self._columns, self._starts = columns, np.cumsum([0, *map(len, columns)])
        self.size, self.is_stored = int(self._starts[-1]), all(column.is_stored for column in columns)

    def _by_part(self, indices: Int64s) -> Iterator[tuple[Column, Int64s, Int64s]]:
        """Each part, its places among the indices, and its rows there."""
        parts = self._starts.searchsorted(indices, side="right") - 1
        for part in np.unique(parts).tolist():
            places = np.flatnonzero(parts == part)
            yield self._columns[part], places, indices[places] - self._starts[part]

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        by_place: dict[int, object] = {}
        for column, places, rows in self._by_part(indices):
            by_place.update(zip(places.tolist(), column.values(rows, fetched), strict=True))
        return [by_place[place] for place in range(len(indices))]

    def cells(self, indices: Int64s, name: str, rows: Int64s, fetched: Fetched) -> Cells | list[Any]:
        groups = list(self._by_part(indices))
        parts = [column.cells(local, name, rows[places], fetched) for column, places, local in groups]
        return merged(parts, np.concatenate([places for _, places, _ in groups]), name, rows) if groups else []

    def lengths(self, name: str, indices: Int64s | slice) -> Int64s | None:
        lengths = [part for column in self._columns if (part := column.lengths(name, ALL_ROWS)) is not None]
        return np.concatenate(lengths)[indices] if len(lengths) == len(self._columns) else None


def merged(parts: list[Cells | list[object]], places: Int64s, name: str, numbers: Int64s) -> Cells | list[object]:
    """The parts' rows as one column, in which the i-th of them all stands at `places[i]`."""
    cells = [part for part in parts if isinstance(part, Cells)]
    if len(cells) == len(parts) and len({part.scalar for part in cells}) == 1:
        return merge_cells(cells, places, name, numbers)
    values = [value for part in parts for value in (as_lists(part) if isinstance(part, Cells) else part)]
    return [values[i] for i in places.argsort().tolist()]


def is_buffers(column: Column) -> bool:
    """Whether its rows are plain numbers, or lists of them, that `cells` finds in buffers."""
    return is_buffers(column.column) if isinstance(column, Reordered) else isinstance(column, BufferColumn)


def ragged_column(ragged: Ragged) -> Column:
    column = BufferColumn([(ragged.values, ragged.offsets)])
    column.origin = ragged_column, (ragged,)  # It knows which file it was made over.
    return column


def numbers_column(values: list[Any], name: str) -> Column | None:
    """Python numbers, or lists of them, copied into buffers, whose pages workers do not dirty by reading."""
    rank = rank_of(values)
    if rank not in (0, 1) or not all(isinstance(value, (list, tuple, int, float, type(None))) for value in values):
        return None
    if rank == 0 and None in values:  # Fine as a note beside the rows; a collator refuses it.
        return None
    cells = (read_sequences if rank else read_scalars)(values, name, range(len(values)))
    if cells.floating:
        # Kept in 64 bits, so that rows come back as they went in.
        flat = np.array([number for value in values for number in value] if rank else values, np.float64)
    else:
        flat = compact(cells.flat(cells.dtype))
    return BufferColumn([(flat, np.append(0, cells.lengths().cumsum()) if rank else None)])
