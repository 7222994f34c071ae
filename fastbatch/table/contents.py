"""Digests of what rows hold, by which ranks and resumed runs tell that they have the same rows."""

import marshal
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from fastbatch.table.columns import is_sequence
from fastbatch.table.row_source import Row

# A digest for each column. A row that is no dict is the column "".
Contents = dict[str, int]
# Later versions of marshal's format write equal values differently, by what else refers to them.
_MARSHAL_VERSION = 2
_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_MOST_ITEMS = 1024


def contents_of(rows: Sequence[Row]) -> Contents:
    """Equal in every process, for lists as for arrays.

    Beside tokens only whole numbers count, since paths and computed floats may differ between machines.
    """
    columns: dict[str, list[object]] = {}
    for row in rows:
        for name, value in row.items() if isinstance(row, Mapping) else [("", row)]:
            if value is not None:
                columns.setdefault(str(name), []).append(value)
    has_tokens = any(name.endswith("input_ids") for name in columns)
    return {
        name: zlib.crc32(marshal.dumps([*map(_plain, values)], _MARSHAL_VERSION))
        for name, values in columns.items()
        if not has_tokens or name.endswith("input_ids") or _holds_whole_numbers(values[0])
    }


def spread_over(rows: Sequence[Row], most: int) -> list[Row]:
    """About that many at most, with the first and the last."""
    return [*rows[:: len(rows) // (most + 1) + 1], *rows[-1:]]


def changed_columns(first: Contents, second: Contents) -> list[str]:
    """A column that only one of them has does not make other rows."""
    return sorted(name for name in first.keys() & second.keys() if first[name] != second[name])


def in_words(columns: Iterable[str]) -> str:
    return f"column {name!r}" if (name := min(columns)) else "their values"


def _holds_whole_numbers(value: Any) -> bool:
    while is_sequence(value) and len(value):
        value = value[0]
    return isinstance(_plain(value), int)


def _plain(value: Any) -> Any:
    """As numbers, text and lists. Long sequences are thinned out, and an object that shows nothing is its type."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return [[str(name), _plain(value[name])] for name in sorted(value, key=str) if value[name] is not None]
    if is_sequence(value):
        value = value.reshape(-1) if getattr(value, "ndim", 1) > 1 else value
        value = value[:: len(value) // _MOST_ITEMS + 1]
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [*value] if _PLAIN.issuperset(map(type, value)) else [*map(_plain, value)]
    if is_dataclass(value):
        return _plain(getattr(value, "__dict__", {}))
    if hasattr(value, "tobytes"):  # An image of PIL's.
        return zlib.crc32(value.tobytes())
    return value if type(value) in _PLAIN else type(value).__name__
