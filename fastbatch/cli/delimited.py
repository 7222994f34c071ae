"""CSV and TSV: finding the delimiter, and whether quotes are syntax or text."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, zip_longest
from typing import Final

# In characters. A quote that is never closed would otherwise bring the rest of the file into memory.
LONGEST_ROW = 1 << 25
_DELIMITERS = "\t,;|"
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*"')
# Each row's line and fields, with the header first.
Records = Iterator[tuple[int, list[str]]]


def read_delimited(
    lines: Callable[[], Iterator[str]], usual: str, delimiter: str | None, quoting: str | None, skipped: int
) -> Records:
    """`usual` is the delimiter that the file's name suggests; `skipped` lines stood before those that `lines` gives."""
    header = next((line for line in lines() if line.strip(f' \n"{_DELIMITERS}')), "")
    outside_quotes = _WELL_QUOTED.sub("", header)
    delimiter = delimiter or max(usual + _DELIMITERS, key=outside_quotes.count)
    spaced = outside_quotes.count(delimiter) == outside_quotes.count(f"{delimiter} ") > 0
    parse = partial(_parse, lines, delimiter, spaced, skipped)
    if quoting is not None or not any('"' in line for line in lines()):
        return parse(quoting == "csv")
    return parse(_is_quoted(parse, delimiter))


def _is_quoted(parse: Callable[[bool], Records], delimiter: str) -> bool:
    # A writer that quotes would have quoted every field that holds a quote.
    has_bare_quotes, rows = False, 0
    try:
        for _, row in islice(parse(False), 1, None):
            has_bare_quotes = has_bare_quotes or any('"' in own and not _WELL_QUOTED.fullmatch(own) for own in row)
            rows += 1
    except ValueError:
        return True
    try:
        quoted_rows = sum(1 for _ in parse(True)) - 1
    except ValueError:
        if delimiter == "\t":  # TSV is often written without any quoting.
            return False
        raise
    if rows != quoted_rows:
        both = zip_longest(*((line for line, _ in parse(quoted)) for quoted in (False, True)))
        first = next((a for a, b in both if a != b), 0) or deque(parse(False), 1)[0][0]
        raise ValueError(
            f"its quotes can be read in two ways from about line {first - 1}: as text ({rows:,} rows; pass "
            f"--quoting none), or as enclosing line breaks ({quoted_rows:,} rows; pass --quoting csv)."
        )
    return not (delimiter == "\t" and has_bare_quotes)


def _parse(lines: Callable[[], Iterator[str]], delimiter: str, spaced: bool, skipped: int, quoted: bool) -> Records:
    csv.field_size_limit(LONGEST_ROW)
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    line = skipped + 1
    try:
        for row in reader:
            # In a file of one column, "" is an empty text; a blank line has no field at all.
            if any(map(str.strip, row)) or (row == [""] and len(header) == 1):
                yield line, _fitted(row, header, line, delimiter) if header else row
                header = header or row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row at line {line} has a quote that is not closed properly ({error}). "
            "Mend it, or pass --quoting none if quotes are ordinary text in this file."
        ) from None


def _fitted(row: list[str], header: list[str], line: int, delimiter: str) -> list[str]:
    width = len(header)
    if len(row) != width and any(map(str.strip, (*header[len(row) :], *row[width:]))):
        raise ValueError(
            f"line {line} has {len(row)} fields separated by {delimiter!r}, and the header, "
            f"{delimiter.join(header)[:60]!r}, has {width}. Mend that line; or pass --skip-lines if "
            "something stands above the header, or --delimiter or --quoting if those were misjudged."
        )
    if row[-1].lstrip("\ufeff") == header[-1] and [field.lstrip("\ufeff") for field in row] == header:
        raise ValueError(f"line {line} repeats the header, as when files are joined. Remove that line.")
    return row + [""] * (width - len(row))
