"""A column whose rows are arrays with several axes: padded, joined end to end, or packed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.buffers import as_array, is_supported
from fastbatch._core.cells import Cells, lines_of, place
from fastbatch._core.lists import read_numbers
from fastbatch.collators.batch import FLOAT32, filled, pad_bits, wrapped


def array_at(value: object, name: str, rows: Int64s | None, position: int) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise ValueError(
            f"{place(name, rows, position)} is a masked array, whose mask would be lost. Pass its filled()."
        )
    try:
        array = as_array(value) if isinstance(value, (list, tuple)) or hasattr(value, "ndim") else None
    except ValueError:
        array = None
    if array is None or not array.ndim or not is_supported(array.dtype):
        kind = "null" if value is None else type(value).__name__
        raise ValueError(f"{place(name, rows, position)}: found {kind}, not an array of numbers. Convert it to one.")
    return array


def rows_of(cells: Cells) -> list[Array]:
    return np.split(cells.flat(cells.dtype), cells.lengths().cumsum()[:-1])


def regular(values: Sequence[Any], name: str, rows: Int64s | None, rank: int, pad: float) -> list[object]:
    """Nested lists as arrays, with their short and missing lists padded."""

    def array(position: int, value: Sequence[object]) -> object:
        number = np.array([position if rows is None else rows[position]])
        cells = read_numbers([[() if item is None else item for item in value]], name, number, rank)
        return filled(cells, (*cells.shape[1:], cells.longest), cells.longest, pad, False, None, False)

    return [array(i, value) if isinstance(value, (list, tuple)) else value for i, value in enumerate(values)]


def without_gaps(rows: list[Any], gap: object) -> list[Any]:
    """A dataset with a format turns a tokenizer's None into NaN, and its numbers into floats."""

    def filled(value: object) -> object:
        return gap if value is None or value != value else int(value) if isinstance(value, float) else value

    lists = (row.tolist() if hasattr(row, "tolist") else row for row in rows)
    return [[*map(filled, row)] if isinstance(row, (list, tuple)) else row for row in lists]


class Arrays:
    """A column whose rows are arrays with equally many axes."""

    def __init__(self, values: Cells | Sequence[object], name: str, rows: Int64s | None) -> None:
        self.name, self.rows = name, rows
        given = rows_of(values) if isinstance(values, Cells) else values
        self.arrays = [array_at(value, name, rows, i) for i, value in enumerate(given)]
        self.rank = self.arrays[0].ndim
        for i, array in enumerate(self.arrays):
            if array.ndim != self.rank:
                raise ValueError(f"{self.place(i)} has {array.ndim} axes, not {self.rank}. Give every row as many.")
        # Plain tuples: after a large copy, each call of numpy's waits for memory.
        self.shapes = [array.shape for array in self.arrays]
        self.largest: list[int] = [*map(max, zip(*self.shapes, strict=True))]

    def without_first_axis(self) -> "Arrays":
        return Arrays([array[0] for array in self.arrays], self.name, self.rows)

    def lengths(self, axis: int) -> Int64s:
        return np.array([shape[axis] for shape in self.shapes], np.int64)

    def place(self, position: int) -> str:
        return place(self.name, self.rows, position)

    def require_equal(self, axes: slice, remedy: str) -> None:
        for i, shape in enumerate(self.shapes):
            if shape[axes] != self.shapes[0][axes]:
                raise ValueError(f"{self.place(i)} has the shape {shape}, beside {self.shapes[0]}. {remedy}.")

    def padded(self, shape: list[int], pad: float, as_torch: bool, left: Sequence[int] = ()) -> object:
        """The arrays in the first corner of `shape`, or at the end of the `left` axes. Doubles become float32."""
        smallest = map(min, zip(*self.shapes, strict=True))
        outer = max((axis for axis, size in enumerate(smallest) if size < shape[axis]), default=0)
        try:
            cells = lines_of(self.arrays, tuple(shape[:outer]), self.name, self.rows)
        except MemoryError as error:
            raise MemoryError(
                f"{self.place(self.shapes.index(max(self.shapes, key=max)))} is too large. {error}"
            ) from None
        width = math.prod(shape[outer:])
        padded = filled(cells, (len(self.arrays), *shape), width, pad, outer in left, None, as_torch)
        if rolled := [axis for axis in left if axis < outer]:
            for row, of_row in zip(as_array(padded), self.shapes, strict=True):
                row[...] = np.roll(row, np.subtract(shape, of_row)[rolled], rolled)
        return padded

    def joined(self, pad: float, as_torch: bool, slots: Int64s | None = None, lines: int = 0) -> object:
        """End to end along the first axis, and padded on the others. With `slots`, each takes that many entries of it,
        and the whole is folded into `lines`.
        """
        dtype = np.result_type(*{array.dtype for array in self.arrays if array.size} or [self.arrays[0].dtype])
        rooms, others = [shape[0] for shape in self.shapes] if slots is None else slots.tolist(), self.largest[1:]
        joined, start = np.empty((sum(rooms), *others), FLOAT32 if dtype == np.float64 else dtype), 0
        for array, room in zip(self.arrays, rooms, strict=True):
            stretch, start = joined[start : start + room], start + room
            if stretch.shape != array.shape:
                stretch.view(f"i{stretch.itemsize}").fill(pad_bits(pad, stretch.dtype, self.name))
                stretch = stretch[tuple(map(slice, array.shape))]
            if array.size:
                stretch[...] = array
        folded = joined.reshape(lines, len(joined) // lines, *joined.shape[1:]) if lines else joined
        return wrapped(folded, as_torch, self.name)
