"""What the other rooms ask of a map-style dataset, whatever holds its rows."""

import math
from collections.abc import Container, Mapping
from typing import Any, Protocol

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.cells import Cells
from fastbatch._core.lists import rank_of
from fastbatch.table.columns import has_choices, has_items, is_sequence

# Usually a dict of columns, but a user's dataset may yield anything.
Row = Any
# Some rows by column: over their buffers where there are any, else as Python objects.
Columns = dict[str, Cells | list[Any]]


class Collate(Protocol):
    """Any collator, ours or another library's."""

    def __call__(self, rows: list[Row], /) -> Any: ...


class RowSource(Protocol):
    """Methods trust the indices that they are given. `source_of` finds a dataset's source."""

    @property
    def names(self) -> list[str] | None:
        """The columns, or None if rows can only be read whole, which may decode or transform them."""

    def __len__(self) -> int: ...

    def sizes(self, column: str, indices: Int64s | None = None) -> Array:
        """`row_length` of those rows or of all, without reading them if that can be done."""

    def cells(self, indices: Int64s, numbers: Int64s) -> Columns:
        """Errors call the rows by their `numbers`."""

    def rows(self, indices: Int64s) -> list[Row]: ...

    def select(self, names: Container[str]) -> "RowSource":
        """The same rows, with only those of these columns that they have."""


class NoLengths(ValueError):
    """The column is missing, or holds something that has no length."""


def no_column(name: str, names: list[str], row: int) -> NoLengths:
    return NoLengths(f"column {name!r} is missing from row {row}, which has {names}. Tokenize first, or pass column=.")


def row_length(row: Row, name: str, number: int) -> float:
    """The length of a row dict's column, or of a bare sequence. Outside columns of ids, also of text, or a number."""
    if isinstance(row, (list, tuple)) and len(row) and rank_of(row[:1]) != 0:
        raise NoLengths(
            f"row {number} is neither a dict of columns nor a list of tokens. Pass column= with a function of a row."
        )
    if isinstance(row, Mapping) and name not in row:
        raise no_column(name, list(row), number)
    value = row[name] if isinstance(row, Mapping) else row
    if value is None:
        raise ValueError(f"column {name!r}, row {number} is null. Fill or filter such rows.")
    if has_items(value) and has_choices(name) and len(value) and is_sequence(value[0]):
        if not all(map(is_sequence, value)):
            raise ValueError(f"column {name!r}, row {number} has both lists and numbers. Nest every row equally deep.")
        return max(map(len, value))
    if has_items(value):
        return len(value)
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    if has_choices(name) or type(plain) is bool or not isinstance(plain, (str, int, float)):
        raise NoLengths(
            f"column {name!r}, row {number} holds {type(value).__name__}, not a sequence of tokens. "
            "Tokenize first, or pass column=."
        )
    if not isinstance(plain, str) and not 0 <= plain < math.inf:
        raise ValueError(f"column {name!r}, row {number} is {plain}, which is no length. Mend or filter such rows.")
    return len(plain) if isinstance(plain, str) else plain
