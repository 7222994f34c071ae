"""Some rows of a data file. Files are read a block at a time, so that they may be larger than memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

MISSING = object()
BLOCK_ROWS, BLOCK_BYTES = 4096, 1 << 21
Item = TypeVar("Item")


def plain(name: str) -> str:
    """Columns are found in any letter case."""
    return name.strip().casefold()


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

    def _matches(self, name: str) -> list[int]:
        exact = [i for i, own in enumerate(self.names) if own == name]
        return exact or [i for i, own in enumerate(self.names) if plain(own) == plain(name)]

    def column(self, name: str, flag: str) -> Sequence[Any]:
        matches = self._matches(name)
        if not matches:
            raise ValueError(
                f"{self.path} has no column {name!r} at {self.unit} {self.places[0]}; its columns there are "
                f"{[own[:40] for own in self.names[:20]]}. Give one of those to {flag}. "
                "If they are not its header, add one or pass --skip-lines."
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
        return values
