"""Where a JSON file has its rows: one on each line, in an array, under a key, keyed by their ids, or by column."""

import json
import re
import reprlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fastbatch.cli.printing import tell
from fastbatch.cli.reading.blocks import BLOCK_BYTES, LONGEST_ROW, Block, Records, Sought, chunks, too_long
from fastbatch.cli.reading.lines import TextFile, suffix_of

# The characters of a file that is an object, and so is read whole.
_LONGEST_OBJECT = 1 << 29
_KEYS_OF_ROWS = frozenset({"data", "rows", "records", "examples", "items", "train"})
_MEMBERS_LOOKED_AT = 64
_SPACE = re.compile(r"\s*")
_decode = json.JSONDecoder().raw_decode


def read_json(text: TextFile, keys: list[str] | None, sought: Sought) -> Iterator[Block]:
    with text.opened() as file:
        opening = file.read(BLOCK_BYTES).lstrip()[:1]
    if opening not in ("[", "{") or (not keys and _has_a_row_a_line(text, opening)):
        return _blocks(text.path, _of_lines(text), sought, "line")
    if opening == "[" and not keys:
        return _blocks(text.path, _of_array(text), sought, "row")
    rows = _rows_in(text.path, _whole(text), keys or [], sought)
    return _blocks(text.path, ((number, row, 0) for number, row in enumerate(rows)), sought, "row")


def _has_a_row_a_line(text: TextFile, opening: str) -> bool:
    """Tells whether there are several lines, of which the first is a whole value."""
    records = text.records()
    try:
        json.loads(next(records)[1])
    except json.JSONDecodeError:
        return False
    except ValueError:  # The line is too long for a row, but a document may be.
        return opening == "{" and suffix_of(text.path) != ".json"
    return next(records, None) is not None


def _not_json(line: int, reason: str) -> ValueError:
    remedy = "Write one document or a row on each line" if reason == "Extra data" else "Mend it"
    return ValueError(f"line {line} is not JSON ({reason}). {remedy}, or pass --skip-lines for a title above the rows.")


def _of_lines(text: TextFile) -> Records:
    for number, line, size in text.records():
        try:
            yield number, json.loads(line), size
        except json.JSONDecodeError as error:
            raise _not_json(number, error.msg) from None


def _of_array(text: TextFile) -> Records:
    """Gives an item at a time, since `json.load` would hold them all."""
    with text.opened() as file:
        piece, line, number = file.read(BLOCK_BYTES), text.skipped + 1, 0
        # It stands at the bracket or the comma before the next item.
        at = piece.index("]" if "".join(piece.split()) == "[]" else "[")
        while piece[at] != "]":
            try:
                item, end = _decode(piece, _past_space(piece, at + 1))
                if not piece.startswith((",", "]"), end := _past_space(piece, end)):
                    raise json.JSONDecodeError("Expecting ',' or ']'", piece, end)
            except json.JSONDecodeError as error:
                # The item may go on past this piece. Doubling it parses a long item only a few times.
                if len(piece) - at > LONGEST_ROW + 1:
                    raise too_long(f"row {number} is not JSON at line {line + error.lineno - 1}, or") from None
                if not (more := file.read(max(len(piece) - at, BLOCK_BYTES))):
                    raise _not_json(line + error.lineno - 1, error.msg) from None
                piece, line, at = piece[at:] + more, line + piece.count("\n", 0, at), 0
            else:
                yield number, item, end - at
                number, at = number + 1, end
        piece += file.read(BLOCK_BYTES)
        if (end := _past_space(piece, at + 1)) < len(piece):
            raise _not_json(line + piece.count("\n", 0, end), "Extra data")


def _whole(text: TextFile) -> Any:
    with text.opened() as file:
        whole = file.read(_LONGEST_OBJECT + 1)
    if len(whole) > _LONGEST_OBJECT:
        raise ValueError(f"it is an object past the limit of {_LONGEST_OBJECT:,} characters. Save it as JSON Lines.")
    try:
        return json.loads(whole)
    except json.JSONDecodeError as error:
        raise _not_json(text.skipped + error.lineno, error.msg) from None


def _past_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _rows_in(path: Path, value: Any, keys: list[str], sought: Sought) -> list[Any]:
    """Follows the user's keys, and then those that lead to rows with a sought column."""
    for key in keys:
        if not isinstance(value, dict) or not isinstance(value := value.get(key), (list, dict)):
            raise ValueError(f"it has no rows under {key!r}. Give --key the keys that lead to them.")
    if isinstance(value, list):
        return value
    if _are_rows(value, sought):
        return [*value.values()]
    leading = [key for key, member in value.items() if _holds_rows(member, sought)]
    # Beside rows under a usual key, a "text" or a "length" is of the whole set.
    if sought.is_among(value.keys() - leading) and _KEYS_OF_ROWS.isdisjoint(leading):
        return _rows_of_columns(value, sought)
    if not leading:
        raise ValueError(f"it holds {reprlib.repr(value)[:300]}. Give --text or --column a column of it, or --key.")
    if len(leading) > 1:
        if "train" not in leading:
            raise ValueError(f"it has rows under each of {leading[:9]}. Give --key the keys that lead to one.")
        tell(f"reading the rows under 'train' in {path}, and no others. --key chooses others.")
    return _rows_in(path, value, ["train"] if "train" in leading else leading, sought)


def _are_rows(value: Any, sought: Sought) -> bool:
    """Tells whether most members of an array or an object are objects with a sought column."""
    members = [*islice(value.values() if isinstance(value, dict) else value, _MEMBERS_LOOKED_AT)]
    rows = [row for row in members if isinstance(row, dict) and (sought.numbers or sought.is_among(row))]
    return 2 * len(rows) > len(members)


def _holds_rows(value: Any, sought: Sought) -> bool:
    if isinstance(value, dict):
        return _are_rows(value, sought) or any(_holds_rows(member, sought) for member in value.values())
    return isinstance(value, list) and _are_rows(value, sought)


def _rows_of_columns(columns: dict[str, Any], sought: Sought) -> list[Any]:
    """Turns columns, as pandas writes them or as lists, into rows. Any other object is one row."""
    if all(isinstance(column, dict) for column in columns.values()):
        numbers = dict.fromkeys(chain.from_iterable(columns.values()))
        return [{name: column.get(number) for name, column in columns.items()} for number in numbers]
    is_even = len({len(column) if isinstance(column, list) else -1 for column in columns.values()}) == 1
    texts = (column for name, column in columns.items() if sought.is_among([name]) and isinstance(column, list))
    firsts = (column[0] for column in texts if column)
    if is_even and any(isinstance(first, list) or (isinstance(first, str) and first[:1] != "{") for first in firsts):
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [columns]


def _blocks(path: Path, records: Records, sought: Sought, unit: str) -> Iterator[Block]:
    """The first row decides for all whether they are objects, lists of columns, or bare values."""
    first, names = list[Any](), list[str]()
    for places, rows in chunks(records):
        first = first or rows[:1]
        if (kind := type(first[0])) is not dict and not (kind is list and sought.numbers):
            yield Block.of_values(path, _name_of(first[0]), places, rows, unit)
            continue
        if odd := [place for place, row in zip(places, rows, strict=True) if type(row) is not kind]:
            raise ValueError(f"{unit} {odd[0]} is no {'list' if kind is list else 'object'} like the first. Mend it.")
        if kind is list:
            yield Block.of_lists(path, None, places, rows, unit)
        else:
            # A column's number is that which it has in the first rows.
            names = list(dict.fromkeys(chain(names if sought.numbers else (), *rows)))
            yield Block(path, names, partial(_named, rows, names), places, unit)


def _name_of(row: object) -> str:
    """Names the column that a bare value stands for."""
    if isinstance(row, list):
        return "messages" if row and isinstance(row[0], dict) else "input_ids"
    return "text" if isinstance(row, str) and not row.strip().isdigit() else "length"


def _named(rows: list[Any], names: list[str], column: int) -> list[Any]:
    return [row.get(names[column]) for row in rows]
