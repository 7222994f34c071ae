"""How long each row is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from fastbatch._core.arguments import Int64s
from fastbatch._core.lists import rank_of
from fastbatch.mixing.mixture import Mixture
from fastbatch.table import arrow
from fastbatch.table.columns import Column, has_items, is_sequence, ragged_column
from fastbatch.table.ragged import Ragged
from fastbatch.table.table import Table, as_table


class NoLengths(ValueError):
    """The column is missing, or holds something that has no length."""


def lengths_of(data: Any, column: str = "input_ids") -> Int64s:
    """The length of `column` in each row: from offsets where there are any, else by reading rows.

    For multiple choice it is the longest choice's, and for an array that of its first axis.

    >>> lengths_of([{"input_ids": [5, 6]}, {"input_ids": [7]}]).tolist()
    [2, 1]
    """
    if isinstance(data, Mixture):
        return data._per_row(lambda source, rows: _lengths_at(source, column, rows))
    if isinstance(data, Mapping):
        data = Table({column: data[column]} if column in data else data)
    return _lengths_at(data, column, None)


def _lengths_at(data: Any, name: str, rows: Int64s | None) -> Int64s:
    if not hasattr(data, "__len__"):
        raise TypeError(f"{type(data).__name__} has no len(), so its rows cannot be measured. Use BatchStream.")
    if hasattr(data, "iloc"):
        raise TypeError("pandas objects are indexed by label, not by row. Pass dict(frame), or a list.")
    if not len(data):
        return np.zeros(0, np.int64)
    column = _stored_column(data, name)
    lengths = lengths_of(data, name) if isinstance(data, Mixture) else None if column is None else column.lengths(name)
    if lengths is not None:
        return lengths if rows is None else lengths[rows]
    source = data if column is None else column
    numbers = range(len(data)) if rows is None else rows.tolist()
    progress = tqdm(numbers, desc="Measuring rows", unit=" rows", delay=1, leave=False)
    return np.fromiter((row_length(source[row], name, row, column is None) for row in progress), np.int64, len(numbers))


def _stored_column(data: Any, name: str) -> Column | None:
    if isinstance(data, (Ragged, Column)):
        return ragged_column(data) if isinstance(data, Ragged) else data
    if arrow.is_dataset(data) and not arrow.has_transform(data) and name in arrow.dataset_names(data):
        return arrow.dataset_column(data, name, arrow.dataset_row_map(data))
    table = as_table(data)
    if table is not None and name not in table.column_names:
        raise _no_column(name, table.column_names, 0)
    return None if table is None else table._column(name)


def _no_column(name: str, names: list[str], row: int) -> NoLengths:
    return NoLengths(f"column {name!r} is missing from row {row}, which has {names}. Tokenize first, or pass column=.")


def row_length(value: Any, name: str, row: int, is_row: bool = True) -> int:
    """The length of a row dict's column, or of a bare sequence."""
    if is_row and isinstance(value, Mapping):
        if name not in value:
            raise _no_column(name, list(value), row)
        value = value[name]
    elif is_row and isinstance(value, (list, tuple)) and rank_of(value[:1]) != 0 and len(value):
        raise NoLengths(f"row {row} is neither a dict of columns nor a list of tokens. Pass its lengths to a sampler.")
    if value is None:
        raise ValueError(f"column {name!r}, row {row} is null. Fill or filter such rows.")
    if not has_items(value):
        raise NoLengths(
            f"column {name!r}, row {row} holds {type(value).__name__}, not a sequence of tokens. "
            "Tokenize first, or pass column=."
        )
    if name.endswith("input_ids") and len(value) and is_sequence(value[0]):
        return max(map(len, value))
    return len(value)
