"""Rows of differing length over flat buffers."""

import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from fastbatch._core.arguments import Array
from fastbatch._core.buffers import as_array, check_offsets, is_supported
from fastbatch.table.reopening import by_path, reduced


class Ragged:
    """Row i is `values[offsets[i]:offsets[i + 1]]`. Neither array is copied, unless it is strided or byte-swapped.

    >>> Ragged([7, 8, 9], [0, 1, 3])[1].tolist()
    [8, 9]
    """

    def __init__(self, values: ArrayLike, offsets: ArrayLike) -> None:
        self.values, self.offsets = _flat("values", values), _flat("offsets", offsets)
        if isinstance(values, list) and not values:
            self.values = self.values.astype(np.int64)
        if self.values.ndim != 1 or not is_supported(self.values.dtype):
            raise ValueError(
                f"Ragged: values must be a flat array of numbers that fit 64 bits, not {self.values.dtype} "
                f"of shape {self.values.shape}."
            )
        if self.offsets.ndim != 1 or self.offsets.dtype.kind not in "iu":
            raise ValueError("Ragged: offsets must be a flat array of integers, one more than there are rows.")
        if self.offsets.dtype not in (np.int32, np.int64):
            self.offsets = self.offsets.astype(np.int64)
        check_offsets(self.offsets, len(self.values), "Ragged")
        self._pickled = by_path(self.values), by_path(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        row = row_number(row, len(self))
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __reduce__(self) -> Any:
        return reduced(Ragged, self._pickled)

    def __repr__(self) -> str:
        return f"Ragged({len(self):,} rows of {self.values.dtype})"


def _flat(name: str, given: ArrayLike) -> Array:
    if isinstance(given, (list, tuple)) and any(hasattr(row, "__len__") for row in given):
        raise ValueError(
            f"Ragged: {name} must be a flat array of numbers. For lists of rows, use Table({{'input_ids': rows}})."
        )
    return as_array(given)


def row_number(index: SupportsIndex, rows: int) -> int:
    """An index as Python reads it: negative ones count from the end."""
    if not hasattr(index, "__index__"):
        raise TypeError(f"A row number must be an integer, not {type(index).__name__}.")
    if not -rows <= operator.index(index) < rows:
        raise IndexError(f"row {index} is out of range: there are {rows:,} rows.")
    return operator.index(index) % rows
