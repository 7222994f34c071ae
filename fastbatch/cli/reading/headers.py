"""Rows of cells, from CSV or a workbook: which one is the header, if any."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from fastbatch.cli.printing import tell
from fastbatch.cli.reading.blocks import Block, Sought, column_at, in_blocks

# Each row's place in the file, and its cells.
Records = Iterator[tuple[int, list[str]]]
# A header is looked for among this many lines.
MOST_TITLE_LINES = 30
_USUAL_NAMES = frozenset({"text", "label", "id", "index", "length", "prompt", "question", "sentence", "sentence1"})


def title_lines(path: Path, rows: Sequence[list[str]], sought: Sought) -> int:
    """How many of the first rows stand above the header."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if (header := next((number for number, row in enumerate(rows) if sought.is_among(row)), None)) is not None:
        # A title is narrower than the header. One line of it may be wider, if a blank row sets it off.
        as_wide = sum(width >= widths[header] for width in widths[:header])
        is_titled = any(widths[:header]) and as_wide <= (not widths[header - 1])
    else:
        # Without a name to go by, a title is single cells, which are set off or lack the sought columns.
        header = next((number for number, width in enumerate(widths) if width > 1), 0)
        lacks_columns = all(len(row) < max(sought.numbers, default=0) for row in rows[:header])
        is_titled = any(widths[:header]) and (not widths[header - 1] or lacks_columns)
    if is_titled:
        tell(f"{path} has a title, which is left out: {next(filter(str.strip, chain(*rows)))[:60]!r}.")
    return header if is_titled else 0


def has_header(path: Path, rows: Sequence[list[str]], sought: Sought, declared: bool | None) -> bool:
    """By the first two rows. Only a file whose columns are all given by number may lack one."""
    if declared is not None or not sought.numbers or not rows or sought.is_among(rows[0]):
        return declared is not False
    first = [cell.strip() for cell in rows[0]]
    if all(str(number) in first for number in sought.numbers):
        names = [*filter(None, first)]
        is_counting = any(names == [*map(str, range(start, start + len(names)))] for start in (0, 1))
        if is_counting or max(sought.numbers) > len(first):
            return True
        raise ValueError(
            f"its first row holds {min(sought.numbers)}, which may be a name. Pass --header or --no-header."
        )
    heads_numbers = any(
        below.strip().isdigit() and cell.isidentifier() for cell, below in zip(first, rows[-1], strict=False)
    )
    if heads_numbers or not _USUAL_NAMES.isdisjoint(map(str.casefold, first)):
        tell(f"the first row of {path} is taken for its header. If it is a row, pass --no-header.")
        return True
    tell(f"the first row of {path} counts as a row. If it is a header, pass --header.")
    return False


def blocks_of(path: Path, names: list[str], records: Iterable[tuple[int, list[str]]], unit: str) -> Iterator[Block]:
    for block in in_blocks((record, sum(map(len, record[1]))) for record in records):
        places, rows = zip(*block, strict=True)
        yield Block(path, names, partial(column_at, rows), places, unit)


def numbered_names(columns: int) -> list[str]:
    return [*map(str, range(1, columns + 1))]
