"""Named columns that collators read without making Python objects."""

from abc import ABC
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa

from fastbatch._core.arguments import Int64s, whole_number
from fastbatch._core.buffers import BFLOAT16, as_array, is_tensor
from fastbatch._core.lists import as_indices, rank_of
from fastbatch.table import arrow
from fastbatch.table.columns import (
    ALL_ROWS,
    BufferColumn,
    Column,
    ObjectColumn,
    Reordered,
    Windows,
    blocks,
    has_items,
    is_sequence,
    joined_column,
    numbers_column,
    ragged_column,
)
from fastbatch.table.media import WITH_GAPS, transposed
from fastbatch.table.ragged import Ragged, row_number
from fastbatch.table.row_source import Row
from fastbatch.table.sources import ColumnSource, Rows, register

_COMPARED_ROWS = 32


class ArrowProducer(ABC):  # noqa: B024
    """A data frame of Polars or pandas. What may be read only once must be made a `Table` first."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        has_all = all(hasattr(kind, name) for name in ("columns", "__len__", "__arrow_c_stream__"))
        return has_all and not issubclass(kind, pa.Table) and not hasattr(kind, "__getitems__")


class Table:
    """A map-style dataset over a `datasets.Dataset`, an Arrow table or data frame, a dict of columns or row dicts.

    Arrow and numpy buffers are shared, not copied. `a | b` joins the columns of two tables.

    >>> Table({"input_ids": [[5, 6], [7]], "label": [0, 1]})[1]
    {'input_ids': [7], 'label': 1}
    """

    def __init__(self, data: object) -> None:
        self._columns = columns_in(data)
        sizes = {name: len(column) for name, column in self._columns.items()}
        self._size = next(iter(sizes.values()), 0)
        for name, size in sizes.items():
            if not isinstance(name, str):
                raise ValueError(f"Column names must be text, not {name!r}.")
            if size != self._size:
                raise ValueError(
                    f"column {name!r} has {size:,} rows and column {next(iter(sizes))!r} has {self._size:,}. "
                    "Give every column a value for each row."
                )
        self._source = ColumnSource(self._columns, self._size)

    @property
    def column_names(self) -> list[str]:
        return list(self._columns)

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, key: int) -> Row: ...
    @overload
    def __getitem__(self, key: str) -> Sequence[Any]: ...
    def __getitem__(self, key: int | str) -> Row:
        """A row as a dict, or a column as a lazy sequence."""
        if isinstance(key, str):
            return self._column(key)
        return self._source.rows(np.array([row_number(key, self._size)], np.int64))[0]

    def __getitems__(self, indices: Iterable[int]) -> Sequence[Row]:
        return Rows(self._source, as_indices(indices, self._size), getattr(indices, "place", None))

    def __iter__(self) -> Iterator[Row]:
        return (row for block in blocks(self._size, 64) for row in self._source.rows(block))

    def __or__(self, other: object) -> "Table":
        added = Table(other)._columns
        if shared := [name for name in added if name in self._columns]:
            raise ValueError(f"Both tables have the column {shared[0]!r}. Rename or remove it in one of them.")
        return Table(self._columns | added)

    def __ror__(self, other: object) -> "Table":
        return Table(other) | self

    def __repr__(self) -> str:
        return f"Table({self._size:,} rows, columns {self.column_names})"

    def split(self, max_length: int, *, column: str = "input_ids") -> "Table":
        """Cuts longer rows into consecutive rows of at most `max_length`, without copying or losing a token.

        Columns that are as long as `column` in every row are cut alike. The others repeat.
        """
        max_length = whole_number("max_length", max_length)
        _refuse_random_rows(self._column(column), column)
        lengths = _first_axes(self._column(column), column)
        if lengths is None:
            raise ValueError(f"column {column!r} must hold a list of tokens in every row to be split.")
        pieces = np.maximum(-(-lengths // max_length), 1)
        row_map = np.repeat(np.arange(self._size, dtype=np.int64), pieces)
        starts = (np.arange(len(row_map)) - (pieces.cumsum() - pieces)[row_map]) * max_length
        columns: dict[str, Column] = {}
        for name, other in self._columns.items():
            counts = _first_axes(other, name, lengths)
            aligned = counts is not None and np.array_equal(counts, lengths)
            columns[name] = Windows(other, row_map, starts, max_length) if aligned else Reordered(other, row_map)
        return Table(columns)

    def _column(self, name: str) -> Column:
        if name not in self._columns:
            raise KeyError(f"There is no column {name!r}; the columns are {self.column_names}.")
        return self._columns[name]


register(Table, lambda table: table._source)
register(pa.Table, lambda table: Table(table)._source)
register(ArrowProducer, lambda producer: Table(producer)._source)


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


def _refuse_random_rows(column: Column, name: str) -> None:
    """A row's pieces are read at different times, and would be cut from different rows."""
    if column.is_stored:
        return
    rows = np.arange(0, len(column), len(column) // _COMPARED_ROWS + 1, dtype=np.int64)
    for row, *both in zip(rows, column.values(rows, {}), column.values(rows, {}), strict=True):
        if is_sequence(both[0]) and not np.array_equal(*both):
            raise ValueError(
                f"column {name!r}, row {row} differs each time that it is read, so its pieces would not fit together. "
                "Split before the random transform, or save the table and split what you load."
            )


def _first_axes(column: Column, name: str, expected: Int64s | None = None) -> Int64s | None:
    """Returns each row's length. Reading rows ends in None at one that is no sequence, or not as long as expected."""
    if (stored := column.lengths(name, ALL_ROWS)) is not None:
        return stored
    lengths = np.empty(len(column), np.int64)
    for row, value in enumerate(column):
        if not is_sequence(value):
            return None
        lengths[row] = len(value)
        if expected is not None and expected[row] != lengths[row]:
            return None
    return lengths


def columns_in(data: object) -> dict[str, Column]:
    if isinstance(data, Table):
        return data._columns
    if arrow.is_dataset(data):
        return dict(arrow.DatasetColumns(data))
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        data = pa.Table.from_pandas(data, preserve_index=False)
    elif hasattr(data, "__arrow_c_stream__") and not isinstance(data, (pa.Table, pa.RecordBatch)):
        data = pa.table(data)
    if isinstance(data, (pa.Table, pa.RecordBatch)):
        if len(set(data.column_names)) < data.num_columns:
            raise ValueError(f"Two columns share a name, among {data.column_names}. Rename one.")
        return {name: arrow.arrow_column(data[name]) for name in data.column_names}
    if isinstance(data, (list, tuple)):
        data = transposed(data, range(len(data)))
    if not isinstance(data, Mapping):
        raise TypeError(
            "Table takes a datasets.Dataset, any Arrow table, a dict of columns or a list of row dicts, "
            f"not {type(data).__name__}."
        )
    return {name: _as_column(values, name) for name, values in data.items()}


def _as_column(values: Any, name: str) -> Column:
    if isinstance(values, Column):
        return values
    if isinstance(values, Ragged):
        return ragged_column(values)
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return arrow.arrow_column(values)
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
        return arrow.arrow_column(pa.chunked_array(values))
    if arrow.is_dataset(values):
        raise ValueError(f"{name!r} is a dataset, not a column. Choose one split, as in Table(data[{name!r}]).")
    if not has_items(values):
        raise ValueError(f"column {name!r} must be a list or array with a value for each row, not {repr(values)[:40]}.")
    if isinstance(values, np.ndarray) or is_tensor(values):
        if isinstance(values, np.ma.MaskedArray):
            raise ValueError(f"column {name!r} is a masked array, whose mask would be lost. Pass its filled().")
        if values.ndim == 1 and getattr(values.dtype, "kind", None) in ("M", "m"):
            return arrow.arrow_column(pa.array(values))
        if values.ndim == 1 and rank_of([values]) == 1 and as_array(values).dtype != BFLOAT16:
            return BufferColumn([(as_array(values), None)])
        if values.ndim > 1 or is_tensor(values):
            return ObjectColumn(values)
        values = values.tolist()
    values = list(values)
    if values and all(type(value) is str for value in values):
        return arrow.arrow_column(pa.array(values, pa.large_string()))
    has_gaps = name in WITH_GAPS and any(
        value is None or (isinstance(value, list) and None in value) for value in values
    )
    numbers = None if has_gaps else numbers_column(values, name)
    return ObjectColumn(values) if numbers is None else numbers
