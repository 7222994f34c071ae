"""Some rows of a data file. Files are read a block at a time, so that they may be larger than memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

MISSING = object()
BLOCK_ROWS, BLOCK_BYTES = 4096, 1 << 20
# The characters of a line, a field or a row of JSON, and how deeply what is measured may be nested.
LONGEST_ROW, DEEPEST_ROW = 1 << 25, 200
# What may decide how a measured column counts.
_BESIDE = "count", "labels", "tools"
NO_HEADER = "If they are not its header, give columns by their numbers from 1, or pass --skip-lines, or in JSON --key."
Item = TypeVar("Item")


def plain(name: str) -> str:
    """Columns are found in any letter case."""
    return name.strip().casefold()


def too_long(what: str) -> ValueError:
    return ValueError(f"{what} is longer than the limit of {LONGEST_ROW:,} characters. Cut it into several rows.")


def too_deep(what: str) -> ValueError:
    return ValueError(f"{what} is nested deeper than the limit of {DEEPEST_ROW} levels. Mend or remove that row.")


class Sought:
    """The columns that a command may measure: by their plain names, or by their numbers from 1."""

    def __init__(self, columns: Iterable[str] = ()) -> None:
        given = {*map(plain, columns)}
        self.numbers = {int(name) for name in given if name.isdecimal()}
        self._names = {name for name in given if not name.isdecimal()}

    def is_among(self, names: Iterable[str]) -> bool:
        return not self._names.isdisjoint(map(plain, names))

    def needed(self, names: Sequence[str]) -> list[int]:
        """Which of a file's columns must be read. One at least."""
        wanted = {*self._names, *map(str, self.numbers), *_BESIDE}
        return [
            number
            for number, name in enumerate(map(plain, names))
            if name in wanted or name.endswith("attention_mask") or number + 1 in self.numbers
        ] or [0]


def in_blocks(sized: Iterable[tuple[Item, int]]) -> Iterator[list[Item]]:
    block: list[Item] = []
    total = 0
    for item, size in sized:
        block.append(item)
        total += size
        if len(block) == BLOCK_ROWS or total >= BLOCK_BYTES:
            yield block
            block, total = [], 0
    if block:
        yield block


@dataclass
class Block:
    """Named columns, and where each row stands in the file: at which `unit`, a line or a row."""

    path: Path
    names: list[str]
    values: Callable[[int], Sequence[Any]]
    places: Sequence[int]
    unit: str = "line"

    def has(self, name: str) -> bool:
        return bool(self._matches(name))

    def name_of(self, column: str) -> str:
        """The plain name of a column that it has, which may be given by number."""
        return plain(self.names[self._matches(column)[0]])

    def _matches(self, name: str) -> list[int]:
        exact = [i for i, title in enumerate(self.names) if title == name]
        numbered = [int(name) - 1] if name.isdecimal() and 0 < int(name) <= len(self.names) else []
        return exact or [i for i, title in enumerate(self.names) if plain(title) == plain(name)] or numbered

    def column(self, name: str, flag: str) -> Sequence[Any]:
        matches = self._matches(name)
        if not matches:
            raise ValueError(
                f"{self.path} has no column {name!r} at {self.unit} {self.places[0]}; its columns there are "
                f"{[title[:40] for title in self.names[:20]]}. Give one of those to {flag}. {NO_HEADER}"
            )
        if len(matches) > 1:
            raise ValueError(f"{self.path} has {len(matches)} columns called {name!r}. Rename all but one.")
        return self.values(matches[0])

    def taken(self, rows: Sequence[int], replaced: Mapping[str, list[Any]] | None = None) -> "Block":
        """These rows, with other values in some columns."""
        given = {self._matches(name)[0]: values for name, values in (replaced or {}).items()}

        def values(column: int) -> Sequence[Any]:
            whole = () if column in given else self.values(column)
            return given[column] if column in given else [whole[row] for row in rows]

        return Block(self.path, self.names, values, [self.places[row] for row in rows], self.unit)

    def place(self, name: str, row: int) -> str:
        return f"{self.path}, column {name!r}, {self.unit} {self.places[row]}"

    def filled(self, name: str, flag: str) -> list[Any]:
        values = list(self.column(name, flag))
        for row, value in enumerate(values):
            if value is None or value is MISSING:
                raise ValueError(
                    f"{self.place(name, row)} is {'null' if value is None else 'missing'}. Fill or remove that row."
                )
        return values

    def texts(self, name: str) -> list[str]:
        values = self.filled(name, "--text")
        for row, value in enumerate(values):
            if not isinstance(value, str):
                raise ValueError(
                    f"{self.place(name, row)} holds {type(value).__name__}, not text. Give --text a column of text."
                )
            if len(value) > LONGEST_ROW:
                raise too_long(self.place(name, row))
        return values


def of_one_column(path: Path, name: str, values: Sequence[Any], places: Sequence[int], unit: str = "line") -> Block:
    return Block(path, [name], lambda _: values, places, unit)


def column_at(rows: Sequence[Sequence[Any]], column: int) -> list[Any]:
    return [row[column] for row in rows]
