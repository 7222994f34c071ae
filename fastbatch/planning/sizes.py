"""Checked copies of the lengths that users pass, so that later changes to their arrays cannot spoil a plan."""

from numbers import Real
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS, as_array
from fastbatch._core.lists import read_integers
from fastbatch._core.plans import narrow


def as_sizes(lengths: Any, what: str = "length") -> Array:
    """Checks and copies lengths, as (rows,) or (rows, parts). They are int32, or float64 if any is a fraction."""
    array: Array | None = read_integers(lengths)
    if array is None:
        if not hasattr(lengths, "__len__"):
            raise ValueError(f"Expected a {what} for each row, not {type(lengths).__name__}: see fb.lengths_of.")
        if len(lengths) > MAX_ROWS:
            raise ValueError(f"There are {len(lengths):,} rows; a plan holds at most {MAX_ROWS:,}. Shard them.")
        array = _as_numbers(lengths, what)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.dtype == np.int64 and (narrowed := narrow(array.ravel())) is not None:
        return narrowed.reshape(array.shape)
    if array.size and not 0 <= array.min() <= array.max() <= MAX_LENGTH:
        place = np.unravel_index(np.argmin((array >= 0) & (array <= MAX_LENGTH)), array.shape)
        raise ValueError(f"row {place[0]} has the {what} {array[place]:,}. Each must lie between 0 and {MAX_LENGTH:,}.")
    whole = array.astype(np.int32, order="C")
    return whole if array.dtype.kind in "iu" or np.array_equal(whole, array) else array.astype(np.float64, order="C")


def _as_numbers(lengths: Any, what: str) -> Array:
    if hasattr(lengths, "__array__"):
        array = as_array(lengths)
        if array.ndim in (1, 2) and array.dtype.kind in "iuf" and array.shape[1:] != (0,):
            return array.astype(np.float64) if array.dtype.kind == "f" else array
        lengths = array.tolist()
    rows = [value.tolist() if hasattr(value, "tolist") else value for value in lengths]
    parts = len(rows[0]) if rows and isinstance(rows[0], (list, tuple)) else 0
    for row, value in enumerate(rows):
        has_parts = parts and isinstance(value, (list, tuple)) and len(value) == parts
        if not (all(map(_is_number, value)) if has_parts else not parts and _is_number(value)):
            wanted = f"{parts} numbers, as row 0 is" if parts and row else "a number"
            raise ValueError(
                f"row {row} has the {what} {repr(value)[:40]}, which is not {wanted}. "
                "Pass one number for each row, or for each of its parts, as fb.lengths_of(dataset) gives."
            )
    return np.array(rows) if rows else np.zeros(0, np.int32)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
