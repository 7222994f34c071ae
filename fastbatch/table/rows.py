"""A batch of rows that has not been read yet."""

from collections import UserList
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import SupportsIndex

from fastbatch._core.arguments import Int64s
from fastbatch._core.lists import as_indices, transpose
from fastbatch.table.source import Columns, Row, RowSource


class Rows(UserList[Row]):
    """Our collators read its buffers. To any other code it is a list of rows, made when first looked at."""

    def __init__(self, source: RowSource, indices: Int64s) -> None:
        self.source, self.indices, self.unread = source, indices, True

    @cached_property
    def data(self) -> list[Row]:  # type: ignore[override]
        self.unread = False
        return self.source.rows(self.indices)

    # tokenizer.pad insists on isinstance(rows, list). A real subclass would look empty to C code.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __len__(self) -> int:
        return len(self.indices if self.unread else self.data)

    def __copy__(self) -> list[Row]:  # type: ignore[override]
        return list(self.data)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return list, (self.data,)


def rows_at(source: RowSource, indices: Iterable[int]) -> Sequence[Row]:
    """What `__getitems__` gives: unread where a collator could read their buffers."""
    chosen = as_indices(indices, len(source))
    return source.rows(chosen) if source.names is None else Rows(source, chosen)


def columns_of(rows: Iterable[Row]) -> tuple[Columns, Int64s | None]:
    """A new dict of a batch's columns, and the rows' numbers in their dataset if those are known."""
    # Once made, the row dicts may have been changed by a collator that wraps ours.
    if type(rows) is Rows and rows.unread:
        return rows.source.cells(rows.indices, rows.indices), rows.indices
    return transpose(rows), None
