"""The kinds of column that a table is made of."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from fastbatch._core.arguments import Array, DType, Int64s
from fastbatch._core.buffers import as_array, check_offsets
from fastbatch._core.cells import Cells, Chunks, as_lists
from fastbatch._core.lists import rank_of, read_scalars, read_sequences
from fastbatch.table.ragged import Ragged, row_number
from fastbatch.table.reopening import Lost, by_path, reduced

# What one read of a table has fetched from datasets, so that a random transform runs once for all its columns.
Fetched = dict[tuple[int, bytes], Any]
BLOCK_ROWS = 1024
# Looking a row up costs about as much as going through this many in order.
_FEW = 16


def blocks(rows: int, size: int = BLOCK_ROWS) -> Iterator[Int64s]:
    return (np.arange(start, min(start + size, rows), dtype=np.int64) for start in range(0, rows, size))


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

    def lengths(self, name: str) -> Int64s | None:
        """Every row's length, if that can be had without reading rows."""
        return None

    def lengths_at(self, name: str, indices: Int64s) -> Int64s | None:
        """The same for some rows, which may have lengths where others do not."""
        lengths = self.lengths(name)
        return None if lengths is None else lengths[indices]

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
        return (
            reduced(*self.origin, partial(_LostColumn, self.size)) if self.origin else super().__reduce_ex__(protocol)
        )


class _LostColumn(Column):
    def __init__(self, size: int, error: Exception) -> None:
        self.size, self._lost = size, Lost(error)

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        self._lost.fail()


class _Part:
    """Pickles as a pair of values and offsets. Slices of one array each bring only their own values."""

    def __init__(self, values: Array, offsets: Array | None) -> None:
        self._pair = by_path(values), by_path(offsets)

    def __reduce__(self) -> tuple[object, ...]:
        values, offsets = self._pair
        if (
            isinstance(values, np.ndarray)
            and isinstance(offsets, np.ndarray)
            and offsets[-1] - offsets[0] < len(values)
        ):
            values, offsets = values[offsets[0] : offsets[-1]], offsets - offsets[0]
        return tuple, ([values, offsets],)


class BufferColumn(Column):
    """Numbers, or lists of them, in (values, offsets) pairs. Without offsets a row is an entry or a line of values."""

    chunks: Chunks

    def __init__(self, parts: list[tuple[Array, Array | None]]) -> None:
        self.parts = parts
        self.chunks = Chunks(parts)
        self.size = sum(len(values) if offsets is None else len(offsets) - 1 for values, offsets in parts)
        self.origin = BufferColumn, ([_Part(*part) for part in parts],)

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        return as_lists(self.chunks.locate(indices, None, indices))

    def lengths_at(self, name: str, indices: Int64s) -> Int64s | None:
        if len(indices) * _FEW > self.size:
            return super().lengths_at(name, indices)
        cells = self.chunks.locate(indices, name, indices)
        return None if cells.scalar else cells.lengths()

    def lengths(self, name: str) -> Int64s | None:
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
        return lengths


class ObjectColumn(Column):
    """Anything that can be indexed by row: a list, or an array or tensor whose first axis is the rows."""

    def __init__(self, items: Any) -> None:
        self.items, self.size = items, len(items)
        self.origin = ObjectColumn, (by_path(items),)
        if getattr(items, "ndim", None) == 2 and rank_of([items]) == 2:
            self.chunks = Chunks([(as_array(items), None)])

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        return [self.items[row] for row in indices.tolist()]

    def lengths(self, name: str) -> Int64s | None:
        axes = getattr(self.items, "ndim", 0)
        return np.full(self.size, self.items.shape[1]) if axes == 2 or (axes > 2 and not has_choices(name)) else None


class Reordered(Column):
    """Row i is row `row_map[i]` of another column."""

    def __init__(self, column: Column, row_map: Int64s) -> None:
        self.column, self.row_map, self.size = column, row_map, len(row_map)
        self.is_stored = column.is_stored

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        return self.column.values(self.row_map[indices], fetched)

    def cells(self, indices: Int64s, name: str, rows: Int64s, fetched: Fetched) -> Cells | list[Any]:
        return self.column.cells(self.row_map[indices], name, rows, fetched)

    def lengths(self, name: str) -> Int64s | None:
        return self.column.lengths_at(name, self.row_map)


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

    def lengths(self, name: str) -> Int64s | None:
        lengths = super().lengths(name)
        return None if lengths is None else np.minimum(lengths - self.starts, self.width)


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
