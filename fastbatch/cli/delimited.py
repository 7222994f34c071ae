"""CSV and TSV: finding the delimiter, and whether quotes are syntax or text."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Final

_DELIMITERS = "\t,;|"
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclass
class Records:
    header: list[str]
    rows: list[list[str]]
    lines: list[int]


def read_delimited(text: str, usual: str, delimiter: str | None, quoting: str | None, skipped: int) -> Records:
    """`usual` is the delimiter that the file's name suggests; `skipped` lines stood before `text`."""
    header = next((line for line in io.StringIO(text) if line.strip(f' \n"{_DELIMITERS}')), "")
    outside_quotes = _WELL_QUOTED.sub("", header)
    delimiter = delimiter or max(usual + _DELIMITERS, key=outside_quotes.count)
    spaced = outside_quotes.count(delimiter) == outside_quotes.count(f"{delimiter} ") > 0

    def parse(quoted: bool) -> Records:
        return _parse(text, delimiter, quoted, spaced, skipped)

    if quoting is not None or '"' not in text:
        return parse(quoting == "csv")
    try:
        bare = parse(False)
    except ValueError:
        return parse(True)
    try:
        quoted = parse(True)
    except ValueError:
        if delimiter == "\t":  # TSV is often written without any quoting.
            return bare
        raise
    if len(bare.rows) != len(quoted.rows):
        first = next((a for a, b in zip(bare.lines, [*quoted.lines, 0], strict=False) if a != b), bare.lines[-1])
        raise ValueError(
            f"its quotes can be read in two ways from about line {first - 1}: as text ({len(bare.rows):,} rows; pass "
            f"--quoting none), or as enclosing line breaks ({len(quoted.rows):,} rows; pass --quoting csv)."
        )
    # A writer that quotes would have quoted every field that holds a quote.
    unquoting_writer = any('"' in field and not _WELL_QUOTED.fullmatch(field) for row in bare.rows for field in row)
    return bare if delimiter == "\t" and unquoting_writer else quoted


def _parse(text: str, delimiter: str, quoted: bool, spaced: bool, skipped: int) -> Records:
    csv.field_size_limit(2**31 - 1)
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)
    records, line = Records([], [], []), skipped + 1
    try:
        for row in reader:
            # In a file of one column, "" is an empty text; a blank line has no field at all.
            if any(field.strip() for field in row) or (row == [""] and len(records.header) == 1):
                _add(records, row, line, delimiter)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row at line {line} has a quote that is not closed properly ({error}). "
            "Mend it, or pass --quoting none if quotes are ordinary text in this file."
        ) from None
    return records


def _add(records: Records, row: list[str], line: int, delimiter: str) -> None:
    if not records.header:
        records.header = row
        return
    width = len(records.header)
    named = max(i for i, name in enumerate(records.header, 1) if name.strip())
    if len(row) < named or any(field.strip() for field in row[width:]):
        raise ValueError(
            f"line {line} has {len(row)} fields separated by {delimiter!r}, and the header, "
            f"{delimiter.join(records.header)[:60]!r}, has {width}. Mend that line; or pass --skip-lines if "
            "something stands above the header, or --delimiter or --quoting if those were misjudged."
        )
    if [field.lstrip("\ufeff") for field in row] == records.header:
        raise ValueError(f"line {line} repeats the header, as when files are joined. Remove that line.")
    records.rows.append(row + [""] * (width - len(row)))
    records.lines.append(line)
