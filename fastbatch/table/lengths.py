"""How long each row is, by whatever the user says to measure."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array
from fastbatch._core.lists import flat_lengths
from fastbatch.table.columns import has_items
from fastbatch.table.parts import lines_in, padded_sizes, parts_in, sampled_rows
from fastbatch.table.row_source import Row, RowSource, row_length
from fastbatch.table.sources import numbered_rows, numbers_of, source_of
from fastbatch.table.table import Table

# A column, several, or a function that gives a row's length or those of its parts.
Measure = str | Sequence[str] | Callable[[Row], float | Sequence[float]]


@dataclass(frozen=True)
class Unseen:
    """How a stream's rows are measured: by `column`, and by those of `also` that they have.

    Rows that lack it, or have text there, go to `otherwise`, which may give up too.
    """

    column: str
    also: tuple[str, ...]
    otherwise: Callable[[Collection[tuple[int, Row]]], Array | None]

    def __repr__(self) -> str:
        return repr(self.column)


def lengths_of(data: object, column: Measure = "input_ids") -> Array:
    """The length of `column` in each row: from offsets where there are any, else by reading rows.

    For multiple choice it is the longest choice's, for an array that of its first axis, for text its characters, and
    for a number, such as seconds, the number itself. A function of a row may give its length instead.

    Several columns give an array of shape (rows, parts), in which a column of choices is a part for each choice.

    >>> rows = [{"input_ids": [5, 6], "labels": [1]}, {"input_ids": [7], "labels": [2, 3, 4]}]
    >>> lengths_of(rows).tolist(), lengths_of(rows, ("input_ids", "labels")).tolist()
    ([2, 1], [[2, 1], [1, 3]])
    """
    if isinstance(data, Mapping):
        names = [] if callable(column) else names_in(column)
        data = Table({name: data[name] for name in names} if names and all(name in data for name in names) else data)
    elif hasattr(data, "__arrow_c_stream__") and not hasattr(data, "__len__"):
        data = Table(data)
    return sizes_in(source_of(data), column)


def names_in(column: object) -> list[str]:
    names: list[Any] = list(column) if isinstance(column, (list, tuple)) else [column]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"column must be a column's name, several names, or a function of a row, not {column!r}.")
    return names


def sizes_in(source: RowSource, column: Measure) -> Array:
    if callable(column):
        return _by_function(numbered_rows(source), column)
    names = names_in(column)
    if isinstance(column, str):
        is_text(source, column)
        return source.sizes(column)
    sizes = padded_sizes(parts_in(source, names))
    return sizes if sizes.ndim > 1 else sizes[:, None]


def real_tokens_in(source: RowSource, column: Measure) -> Array:
    """Each row's, over all its parts, without any padding that it was stored with."""
    if callable(column):
        sizes = sizes_in(source, column)
    else:
        if isinstance(column, str):
            is_text(source, column)
        sizes = np.column_stack([part.by_row(np.add) for part in parts_in(source, names_in(column))])
    return sizes if sizes.ndim == 1 else sizes.sum(axis=1)


def sizes_of_rows(rows: Collection[tuple[int, Row]], column: Measure | Unseen) -> Array:
    """For a planner, of rows with their numbers. Every choice counts."""
    if callable(column):
        return _by_function(rows, column)
    names, parts = names_in(column.column if isinstance(column, Unseen) else column), []
    if isinstance(column, Unseen) and isinstance(first := next((row for _, row in rows), None), Mapping):
        if isinstance(first.get(column.column, ""), str) and (sizes := column.otherwise(rows)) is not None:
            return sizes
        names += [name for name in column.also if has_items(first.get(name))]
    for name in names:
        if (flat := flat_lengths([row for _, row in rows], name)) is not None:
            parts.append(flat)
            continue
        lengths = numbers_of([row_length(row, name, number) for number, row in rows])
        parts += [lengths] * max((lines_in(row, name) for _, row in rows), default=1)
    return parts[0] if len(parts) == 1 else np.column_stack(parts)


def is_text(source: RowSource, name: str) -> bool:
    """Refuses numbers that were read as text, whose digits would be counted."""
    if name.endswith("input_ids") or (source.names is not None and name not in source.names):
        return False
    values = [row.get(name) if isinstance(row, Mapping) else row for _, row in sampled_rows(source.select([name]))]
    texts = [value for value in values if isinstance(value, str)]
    if not texts or len(texts) < len(values):
        return False
    if all(text.strip().replace(".", "", 1).replace(",", "").isdigit() for text in texts):
        raise ValueError(
            f"column {name!r} holds numbers as text, such as {texts[0][:40]!r} in row 0. "
            f"Convert them, or pass column=lambda row: float(row[{name!r}])."
        )
    return True


def _by_function(rows: Iterable[tuple[int, Row]], function: Callable[[Row], Any]) -> Array:
    by_row: list[list[float]] = []
    has_parts = False
    for number, row in rows:
        try:
            given = function(row)
        except Exception as error:
            raise ValueError(f"row {number}: the function that measures rows failed with {error!r}.") from error
        value = given.tolist() if hasattr(given, "tolist") else given
        has_parts = has_parts if by_row else isinstance(value, (list, tuple))
        sizes = list(value) if isinstance(value, (list, tuple)) else [value]
        if not sizes or not all(map(_is_size, sizes)) or len(sizes) != len(by_row[0] if by_row else sizes):
            raise ValueError(
                f"row {number}: the function that measures rows gave {repr(given)[:40]}. "
                "It must give a number of at least 0, or equally many such numbers for every row."
            )
        by_row.append(sizes)
    flat = numbers_of([size for sizes in by_row for size in sizes])
    return flat.reshape(len(by_row), -1) if has_parts else flat


def _is_size(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
