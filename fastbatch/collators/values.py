"""The rule for a column whose name says nothing of its shape."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.buffers import as_array, is_supported
from fastbatch._core.cells import Cells, lines_of, place
from fastbatch._core.lists import rank_of, read_numbers, read_sequences, transpose
from fastbatch.collators.batch import Draft, filled
from fastbatch.collators.rule import Rule
from fastbatch.table.row_source import Columns


class Values(Rule):
    """Numbers and lists of them are padded to their own longest, arrays on every axis, and dicts as batches."""

    keeps_bools = True

    def settle(self) -> None:
        settings, name = self.settings, str(self.name)
        pads = dict(input_ids=settings.pad_token_id, labels=settings.label_pad, token_type_ids=settings.pad_type_id)
        usual = next((pad for end, pad in pads.items() if name.endswith(end)), int(name == "special_tokens_mask"))
        self.pad = settings.pads.get(self.name, usual)
        self.of_tokens = name.endswith(("labels", "input_ids", "attention_mask"))
        # Floats are taken for vectors, whose size must not be rounded or packed, unless they have a pad value.
        self.floats_are_vectors = self.name not in settings.pads

    def measure(self, columns: Columns, draft: Draft) -> None:
        values = columns[self.name]
        cells = values if isinstance(values, Cells) else self.read(values, draft)
        if cells is not None:
            draft.add(self.name, cells, self.width(cells, draft), self.pad, self.keeps_bools)

    def read(self, values: list[Any], draft: Draft) -> Cells | None:
        """None once the column is in the draft in another way."""
        name, rank = self.name, rank_of(values)
        if rank > 1 and not self.of_tokens and not isinstance(values[0], (list, tuple)):
            arrays = Arrays(values, name, draft.rows)
            draft.apart[name] = partial(arrays.padded, arrays.largest, self.pad or 0)
        elif rank >= 0:
            return read_numbers(values, name, draft.rows, rank)
        elif values and all(isinstance(value, Mapping) for value in values):
            try:
                inner = transpose(values, draft.rows)
            except ValueError as error:
                raise ValueError(f"inside column {name!r}: {error}") from None
            draft.apart[name] = lambda _: self.padder.pad(inner, Draft(draft.rows, draft.left))
        else:
            draft.apart[name] = lambda _: values
        return None

    def width(self, cells: Cells, draft: Draft) -> int:
        if cells.scalar or (cells.floating and self.floats_are_vectors):
            return cells.longest
        cost = self.settings.cost
        return self.settings.width(cells, cost if cells.longest <= cost.fixed else cost.unfixed)

    def per_token(self, columns: Columns, rows: Int64s | None) -> Cells | None:
        """By name and type, never by one batch's shapes."""
        given = columns[self.name]
        cells = given if isinstance(given, Cells) else rank_of(given) == 1 and read_sequences(given, self.name, rows)
        return cells if cells and not cells.scalar and not (cells.floating and self.floats_are_vectors) else None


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
