"""Turning a column's Python values into cells."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastbatch._core.arguments import Int64s
from fastbatch._core.cells import Cells, place
from fastbatch._core.lists import rank_of, read_scalars, read_sequences, transpose
from fastbatch.table.columns import is_sequence

_MAX_LINES = 1 << 27


def read_numbers(values: list[Any], name: str, rows: Int64s | None, rank: int) -> Cells:
    """Cells of values that each have `rank` axes. Short axes other than the last are padded with empty lines."""
    if rank == 0:
        return read_scalars(values, name, rows)
    if rank == 1:
        return read_sequences(values, name, rows)
    shape: tuple[int, ...] = (len(values),)
    for _ in range(rank - 1):
        for i, value in enumerate(values):
            if not is_sequence(value):
                raise ValueError(
                    f"{place(name, rows, i * shape[0] // len(values))}: found {repr(value)[:40]} where a "
                    f"list belongs. Nest every row {rank} deep."
                )
        longest = max(values, key=len, default=())
        if len(values) * len(longest) > _MAX_LINES:
            row = next(i for i, value in enumerate(values) if value is longest) * shape[0] // len(values)
            raise MemoryError(f"{place(name, rows, row)} has {len(longest):,} lists, too many to pad to. Cut it.")
        shape = (*shape, len(longest))
        values = [inner for value in values for inner in (*value, *[()] * (len(longest) - len(value)))]
    return read_sequences(values, name, rows, shape)


def read_tokens(values: Any, name: str, rows: Int64s | None) -> Cells:
    """Cells of a column that must hold sequences of integers."""
    cells = values if isinstance(values, Cells) else read_numbers(values, name, rows, max(rank_of(values), 1))
    if cells.scalar:
        raise ValueError(f"{cells.place(0)}: found one number where a list of tokens belongs. Give each row a list.")
    if cells.floating and cells.longest:
        raise ValueError(f"{cells.place(cells.first_float())}: found a float among token ids. Pass integers.")
    return cells


def real_tokens(mask: Cells) -> Int64s:
    """How many values of each line are not zero."""
    before: Int64s = np.append(0, mask.flat().astype(bool).cumsum())[np.append(0, mask.lengths().cumsum())]
    return np.diff(before)


def check_aligned(cells: Cells, inputs: Cells) -> None:
    line = 0 if cells.scalar or cells.shape != inputs.shape else cells.first_mismatch(inputs)
    if line >= 0:
        raise ValueError(
            f"{cells.place(line)} is not as long as {inputs.name!r} there ({inputs.lengths()[line]:,}). "
            "Give it one value for each token."
        )


def nested_columns(values: list[Any], name: str, rows: Int64s | None) -> dict[str, Any] | None:
    """The columns inside a column of dicts, or None if it holds something else."""
    if not values or not all(isinstance(value, Mapping) for value in values):
        return None
    try:
        return transpose(values, rows)
    except ValueError as error:
        raise ValueError(f"inside column {name!r}: {error}") from None


def rename_labels(columns: dict[str, Any]) -> None:
    """Models call it `labels`. A column of only None, as test sets have, is left out."""
    names = [name for name in ("labels", "label", "label_ids") if name in columns]
    for name in names:
        values = columns.pop(name)
        if isinstance(values, list) and all(value is None for value in values):
            continue
        if name != "labels" and "labels" in columns:
            raise ValueError(f"The rows have the columns {names}, which all mean labels. Remove all but one.")
        columns["labels"] = values
