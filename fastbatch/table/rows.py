"""A batch of rows that has not been read yet."""

from collections import UserList
from functools import cached_property
from typing import Any, Protocol, SupportsIndex

from fastbatch._core.arguments import Int64s
from fastbatch._core.lists import transpose


class Source(Protocol):
    def _rows(self, indices: Int64s) -> list[Any]:
        """Those rows as Python objects."""

    def _cells(self, indices: Int64s, rows: Int64s) -> dict[str, Any]:
        """Those rows by column, as `Cells` or lists. Errors call them by the numbers in `rows`."""


class Rows(UserList[Any]):
    """Our collators read its buffers. To any other code it is a list of rows, made when first looked at."""

    def __init__(self, source: Source, indices: Int64s) -> None:
        self.source, self.indices = source, indices

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self.source._rows(self.indices)

    # tokenizer.pad insists on isinstance(rows, list). A real subclass would look empty to C code.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __len__(self) -> int:
        return len(self.data if "data" in self.__dict__ else self.indices)

    def __copy__(self) -> list[Any]:  # type: ignore[override]
        return list(self.data)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, (self.data,)


def columns_of(rows: Any) -> tuple[dict[str, Any], Int64s | None]:
    """A new dict of a batch's columns, and the rows' numbers in their dataset if those are known."""
    # Once made, the row dicts may have been changed by a collator that wraps ours.
    if type(rows) is Rows and "data" not in rows.__dict__:
        return rows.source._cells(rows.indices, rows.indices), rows.indices
    return transpose(rows), None
