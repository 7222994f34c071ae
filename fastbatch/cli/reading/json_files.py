"""Where a JSON file has its rows: one on each line, in an array, under a key, or keyed by their ids."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from fastbatch.cli.printing import tell
from fastbatch.cli.reading.blocks import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    MISSING,
    Block,
    Sought,
    column_at,
    of_one_column,
    too_deep,
)
from fastbatch.cli.reading.headers import numbered_names
from fastbatch.cli.reading.json_values import JsonValues, not_json
from fastbatch.cli.reading.lines import TextFile, suffix_of

JSON = ".jsonl", ".ndjson", ".json"
# The keys that lead to a value.
Keys = tuple[str, ...]
# Some rows, and the place of each.
Chunks = Iterator[tuple[Sequence[int], list[Any]]]
_KEYS_OF_ROWS = "data", "rows", "records", "examples", "items", "train"
_MOST_KEYS, _MEMBERS_LOOKED_INTO = 3, 64


def read_json(text: TextFile, keys: Sequence[str] | None, sought: Sought) -> Iterator[Block]:
    if not keys and _has_a_row_a_line(text):
        return _blocks(text.path, ((places, _parsed(places, lines)) for places, lines in text.filled_chunks()), sought)
    return _blocks(text.path, _of_document(text, tuple(keys or ()), sought), sought, "row")


def _has_a_row_a_line(text: TextFile) -> bool:
    """As it has unless it is one document. That begins with a bracket, and is on one line or goes on in the next."""
    if (opening := text.head().lstrip()[:1]) not in ("[", "{"):
        return True
    is_named_so = suffix_of(text.path) != ".json" and opening == "{"
    lines = chain.from_iterable(lines for _, lines in text.filled_chunks())
    try:
        first = next(lines)
    except ValueError:
        if is_named_so:
            raise
        return False
    if next(lines, None) is not None:
        with suppress(json.JSONDecodeError, RecursionError):
            json.loads(first)
            return True
    return False


def _parsed(places: Sequence[int], lines: list[str]) -> list[Any]:
    rows = []
    try:
        for line in lines:
            rows.append(json.loads(line))
    except json.JSONDecodeError as error:
        raise not_json(places[len(rows)], error.msg) from None
    except RecursionError:
        raise too_deep(f"line {places[len(rows)]}") from None
    return rows


def _of_document(text: TextFile, keys: Keys, sought: Sought) -> Chunks:
    with text.opened() as file:
        values = JsonValues(file, text.skipped + 1)
        rows_under = keys if keys or values.coming() == "[" else _keys_of_rows(text.path, values, sought)
    with text.opened() as file:
        values = JsonValues(file, text.skipped + 1)
        if rows_under is None:
            yield from _chunks(_objects(values, sought))
            return
        yield from _chunks(_under(values, rows_under))
        if values.coming():
            raise not_json(values.line(), "Extra data")


def _keys_of_rows(path: Path, values: JsonValues, sought: Sought) -> Keys | None:
    """None if the document is itself a row."""
    holders: dict[Keys, bool] = {}
    if _is_row(values, (), sought, holders) or not holders:
        return None
    # Where no rows have a sought column, any will do for the message that names their columns.
    fitting = [keys for keys, has_column in holders.items() if has_column] or [min(holders, key=len)]
    chosen = fitting if len(fitting) == 1 else [keys for keys in fitting if any(key == "train" for key in keys)]
    if len(chosen) != 1:
        raise ValueError(f"it has rows under each of {[' '.join(keys) for keys in fitting[:9]]}. Give one to --key.")
    if len(fitting) > 1:
        tell(f"reading the rows under {' '.join(chosen[0])!r} in {path}, and no others. --key chooses others.")
    return chosen[0]


def _is_row(values: JsonValues, keys: Keys, sought: Sought, holders: dict[Keys, bool]) -> bool:
    """Of the next value. It notes each array or object of objects in it, and whether those have a sought column."""
    if values.coming() == "[":
        for _ in values.inside():
            if isinstance(item := values.value()[0], dict):
                holders.setdefault(keys, sought.is_among(item) and not ("role" in item and keys[-1:] == ("messages",)))
        return False
    if values.coming() != "{" or len(keys) > _MOST_KEYS:
        values.value()
        return False
    is_row, members, objects, rows = False, 0, 0, 0
    for key in map(str, values.inside()):
        if members == _MEMBERS_LOOKED_INTO:
            is_row |= sought.is_among([key])
            values.value()
            continue
        members, objects = members + 1, objects + (values.coming() == "{")
        rows += _is_row(values, (*keys, key), sought, holders)
        is_row |= sought.is_among([key]) and not holders.get((*keys, key))
    # Beside rows under such a key, a "text" or a "length" is of the whole set.
    is_row &= not any(holders.get((*keys, key)) for key in _KEYS_OF_ROWS)
    if not is_row and 2 * objects > members:
        holders[keys] = 2 * rows > members
    if is_row or holders.get(keys):  # What a row holds are no rows.
        for inner in [inner for inner in holders if inner[: len(keys)] == keys and inner != keys]:
            del holders[inner]
    return is_row


def _under(values: JsonValues, keys: Keys) -> Iterator[tuple[list[Any], int]]:
    """Rows, and their characters."""
    if values.coming() not in ("[", "{"):
        raise ValueError(f"line {values.line()} has no rows. Give --key the keys that lead to them.")
    is_found = not keys
    for key in values.inside():
        if not keys:
            if key is None and (numbers := values.whole_numbers()):
                yield numbers, len(numbers)
            row, size = values.value()
            yield [row], size
        elif key == keys[0]:
            is_found = True
            yield from _under(values, keys[1:])
        else:
            _is_row(values, (), Sought(), {})  # It may be too long to be taken whole.
    if not is_found:
        raise ValueError(f"it has no key {keys[0]!r} there. Give --key the keys that lead to its rows.")


def _objects(values: JsonValues, sought: Sought) -> Iterator[tuple[list[Any], int]]:
    """One after another. A single one may have the rows by column, as pandas writes them."""
    is_first = True
    while values.coming():
        row, size = values.value()
        yield _rows_of_columns(row, sought) if is_first and not values.coming() else [row], size
        is_first = False


def _rows_of_columns(columns: dict[str, Any], sought: Sought) -> list[Any]:
    if all(isinstance(column, dict) for column in columns.values()):
        numbers = dict.fromkeys(chain.from_iterable(columns.values()))
        return [{name: column.get(number) for name, column in columns.items()} for number in numbers]
    is_even = len({len(column) if isinstance(column, list) else -1 for column in columns.values()}) == 1
    texts = (column for name, column in columns.items() if sought.is_among([name]) and isinstance(column, list))
    firsts = (column[0] for column in texts if column)
    if is_even and any(isinstance(first, list) or (isinstance(first, str) and first[:1] != "{") for first in firsts):
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [columns]


def _chunks(sized: Iterator[tuple[list[Any], int]]) -> Chunks:
    start, total, rows = 0, 0, list[Any]()
    for more, size in sized:
        rows += more
        total += size
        if len(rows) >= BLOCK_ROWS or total >= BLOCK_BYTES:
            yield range(start, start + len(rows)), rows
            start, total, rows = start + len(rows), 0, []
    if rows:
        yield range(start, start + len(rows)), rows


def _blocks(path: Path, chunks: Chunks, sought: Sought, unit: str = "line") -> Iterator[Block]:
    kind: type | None = None
    names: list[str] = []
    for places, rows in chunks:
        if kind is None:
            kind, name = type(rows[0]), _name_of(rows[0])
        if kind is not dict and not (kind is list and sought.numbers):
            yield of_one_column(path, name, rows, places, unit)
            continue
        for place, row in zip(places, rows, strict=True):
            if not isinstance(row, kind):
                raise ValueError(
                    f"{unit} {place} is no {'list' if kind is list else 'object'} like the first. Mend it."
                )
        if kind is list:
            names = numbered_names(min(map(len, rows)))
            yield Block(path, names, partial(column_at, rows), places, unit)
        else:
            # A column's number is that which it has in the first rows.
            names = list(dict.fromkeys(chain(names if sought.numbers else (), *rows)))
            yield Block(path, names, partial(_named, rows, names), places, unit)


def _name_of(row: object) -> str:
    """What a row that is no object stands for."""
    if isinstance(row, list):
        return "messages" if row and isinstance(row[0], dict) else "input_ids"
    return "text" if isinstance(row, str) and not row.strip().isdigit() else "length"


def _named(rows: list[Any], names: list[str], column: int) -> list[Any]:
    return [row.get(names[column], MISSING) for row in rows]
