"""Tables end to end."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fastbatch._core.arguments import Int64s
from fastbatch._core.cells import Cells, as_lists, merge_cells
from fastbatch.table.columns import BufferColumn, Column, Fetched
from fastbatch.table.table import Table, columns_in


def concat(tables: Iterable[object]) -> Table:
    """The rows of tables, or of anything that `Table` takes, end to end and without copying.

    >>> concat([{"input_ids": [[5, 6]]}, {"input_ids": [[7], [8]]}])[2]
    {'input_ids': [8]}
    """
    if isinstance(tables, (Table, Mapping, str)) or hasattr(tables, "column_names"):
        raise TypeError("concat takes a list of tables, as in concat([first, second]).")
    every = [Table(table) for table in tables]
    filled = [(number, table) for number, table in enumerate(every) if len(table)] or [*enumerate(every[:1])]
    for number, table in filled:
        if odd := {*table.column_names} ^ {*filled[0][1].column_names}:
            raise ValueError(
                f"column {min(odd)!r} is in only one of the tables {filled[0][0]} and {number}. "
                "Give every table the same columns."
            )
    parts = [columns_in(table) for _, table in filled]
    return Table({name: joined_column([part[name] for part in parts]) for name in (parts or [{}])[0]})


def joined_column(columns: list[Column]) -> Column:
    buffers = [part for column in columns if isinstance(column, BufferColumn) for part in column.parts]
    are_numbers = {offsets is None and values.ndim == 1 for values, offsets in buffers}
    is_buffers = all(isinstance(column, BufferColumn) for column in columns) and len(are_numbers) == 1
    column = BufferColumn(buffers) if is_buffers else _Joined(columns)
    column.origin = joined_column, (columns,)  # Each part may pickle as its path.
    return column


class _Joined(Column):
    def __init__(self, columns: list[Column]) -> None:
        self._columns, self._starts = columns, np.cumsum([0, *map(len, columns)])
        self.size, self.is_stored = int(self._starts[-1]), all(column.is_stored for column in columns)

    def _by_part(self, indices: Int64s) -> Iterator[tuple[Column, Int64s, Int64s]]:
        """Each part, its places among the indices, and its rows there."""
        parts = self._starts.searchsorted(indices, side="right") - 1
        for part in np.unique(parts).tolist():
            places = np.flatnonzero(parts == part)
            yield self._columns[part], places, indices[places] - self._starts[part]

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        by_place: dict[int, object] = {}
        for column, places, rows in self._by_part(indices):
            by_place.update(zip(places.tolist(), column.values(rows, fetched), strict=True))
        return [by_place[place] for place in range(len(indices))]

    def cells(self, indices: Int64s, name: str, rows: Int64s, fetched: Fetched) -> Cells | list[Any]:
        groups = list(self._by_part(indices))
        parts = [column.cells(local, name, rows[places], fetched) for column, places, local in groups]
        return merged(parts, np.concatenate([places for _, places, _ in groups]), name, rows) if groups else []

    def lengths(self, name: str) -> Int64s | None:
        lengths = [of_column for column in self._columns if (of_column := column.lengths(name)) is not None]
        return np.concatenate(lengths) if len(lengths) == len(self._columns) else None


def merged(parts: list[Cells | list[object]], places: Int64s, name: str, numbers: Int64s) -> Cells | list[object]:
    """The parts' rows as one column, in which the i-th of them all stands at `places[i]`."""
    cells = [part for part in parts if isinstance(part, Cells)]
    if len(cells) == len(parts) and len({part.scalar for part in cells}) == 1:
        return merge_cells(cells, places, name, numbers)
    values = [value for part in parts for value in (as_lists(part) if isinstance(part, Cells) else part)]
    return [values[i] for i in places.argsort().tolist()]
