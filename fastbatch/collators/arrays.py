"""Arrays of several axes, one from each row."""

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.buffers import as_array, is_supported
from fastbatch._core.cells import Cells, lines_of, place
from fastbatch.collators.batch import filled


class Arrays:
    def __init__(self, values: Cells | list[object], name: str, rows: Int64s | None) -> None:
        self.name, self.rows = name, rows
        if isinstance(values, Cells):
            values = [*np.split(values.flat(values.dtype), values.lengths().cumsum()[:-1])]
        self._arrays = [self._as_array(value, i) for i, value in enumerate(values)]
        self.rank = self._arrays[0].ndim
        for i, array in enumerate(self._arrays):
            if array.ndim != self.rank:
                raise ValueError(f"{self.place(i)} has {array.ndim} axes, not {self.rank}. Give every row as many.")
        self.shapes: Int64s = np.array([array.shape for array in self._arrays], np.int64)
        self.largest: list[int] = self.shapes.max(axis=0).tolist()

    def _as_array(self, value: object, position: int) -> Array:
        try:
            array = as_array(value) if isinstance(value, (list, tuple)) or hasattr(value, "ndim") else None
        except ValueError:
            array = None
        if array is None or not array.ndim or not is_supported(array.dtype):
            found = "null" if value is None else type(value).__name__
            raise ValueError(f"{self.place(position)}: found {found}, not an array of numbers. Convert it to one.")
        return array

    def place(self, position: int) -> str:
        return place(self.name, self.rows, position)

    def require_equal(self, axes: slice, remedy: str) -> None:
        odd = np.flatnonzero((self.shapes[:, axes] != self.shapes[0, axes]).any(axis=1))
        if len(odd):
            shapes = [tuple(self.shapes[i].tolist()) for i in (odd[0], 0)]
            raise ValueError(f"{self.place(odd[0])} has the shape {shapes[0]}, beside {shapes[1]}. {remedy}.")

    def padded(self, shape: list[int], pad: float, as_torch: bool) -> object:
        """The arrays in the first corner of `shape`. They keep their dtype, but for doubles."""
        short_axes = np.flatnonzero((self.shapes != shape).any(axis=0))
        outer = int(short_axes[-1]) if len(short_axes) else 0
        try:
            cells = lines_of(self._arrays, tuple(shape[:outer]), self.name, self.rows)
        except MemoryError as error:
            raise MemoryError(f"{self.place(int(self.shapes.max(axis=1).argmax()))} is too large. {error}") from None
        width = int(np.prod(shape[outer:], dtype=object))
        return filled(cells, (len(self._arrays), *shape), width, pad, False, None, as_torch)
