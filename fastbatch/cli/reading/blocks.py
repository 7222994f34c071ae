"""Some rows of a data file. Files are read a block at a time, so that they may be larger than memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BLOCK_ROWS, BLOCK_BYTES = 4096, 1 << 20
# The characters of a line, a field or a row of JSON.
LONGEST_ROW = 1 << 25
NO_HEADER = "If they are not its header, give columns by their numbers from 1, or pass --skip-lines, or in JSON --key."
# Each row's place in the file, the row, and its characters.
Records = Iterator[tuple[int, Any, int]]


def plain(name: str) -> str:
    """Columns are found in any letter case."""
    return name.strip().casefold()


def too_long(what: str) -> ValueError:
    return ValueError(f"{what} is longer than the limit of {LONGEST_ROW:,} characters. Cut it into several rows.")


class Sought:
    """The columns that a command may measure: by their plain names, or by their numbers from 1."""

    def __init__(self, columns: Iterable[str]) -> None:
        self.given = {*map(plain, columns)}
        self.numbers = {int(name) for name in self.given if name.isdecimal()}
        self._names = {name for name in self.given if not name.isdecimal()}

    def is_among(self, names: Iterable[str]) -> bool:
        return not self._names.isdisjoint(map(plain, names))


@dataclass
class Block:
    """Named columns, and where each row stands in the file: at which `unit`, a line or a row."""

    path: Path
    names: list[str]
    # Gives a column by its index in `names`.
    values: Callable[[int], Sequence[Any]]
    places: Sequence[int]
    unit: str

    @staticmethod
    def of_values(path: Path, name: str, places: Sequence[int], values: Sequence[Any], unit: str = "line") -> "Block":
        return Block(path, [name], lambda _: values, places, unit)

    @staticmethod
    def of_lists(path: Path, header: list[str] | None, places: list[int], rows: list[Any], unit: str) -> "Block":
        names = header or numbered_names(min(map(len, rows)))
        return Block(path, names, lambda column: [row[column] for row in rows], places, unit)

    def has(self, name: str) -> bool:
        return bool(self.matches(name))

    def matches(self, name: str) -> list[int]:
        """Finds columns by their exact name, or else by their plain name, or else by number."""
        exact = [i for i, title in enumerate(self.names) if title == name]
        numbered = [int(name) - 1] if name.isdecimal() and 0 < int(name) <= len(self.names) else []
        return exact or [i for i, title in enumerate(self.names) if plain(title) == plain(name)] or numbered

    def column(self, name: str, flag: str) -> Sequence[Any]:
        matches = self.matches(name)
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
        given = {self.matches(name)[0]: values for name, values in (replaced or {}).items()}

        def values(column: int) -> Sequence[Any]:
            whole = () if column in given else self.values(column)
            return given[column] if column in given else [whole[row] for row in rows]

        return Block(self.path, self.names, values, [self.places[row] for row in rows], self.unit)

    def place(self, name: str, row: int) -> str:
        return f"{self.path}, column {name!r}, {self.unit} {self.places[row]}"

    def filled(self, name: str, flag: str) -> list[Any]:
        values = list(self.column(name, flag))
        for row, value in enumerate(values):
            if value is None:
                raise ValueError(f"{self.place(name, row)} is null or missing. Fill or remove that row.")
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


def chunks(records: Records) -> Iterator[tuple[list[int], list[Any]]]:
    """Gives the places and the rows of each block."""
    places, rows, total = list[int](), list[Any](), 0
    for place, row, size in records:
        places.append(place)
        rows.append(row)
        total += size
        if len(rows) == BLOCK_ROWS or total >= BLOCK_BYTES:
            yield places, rows
            places, rows, total = [], [], 0
    if rows:
        yield places, rows


def numbered_names(columns: int) -> list[str]:
    return [*map(str, range(1, columns + 1))]
