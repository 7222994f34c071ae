"""CSV and TSV: finding the delimiter, and whether quotes are syntax or text."""

import argparse
import csv
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Final

from fastbatch.cli.reading.blocks import LONGEST_ROW, Block, Sought
from fastbatch.cli.reading.headers import MOST_TITLE_LINES, Records, blocks_of, has_header, numbered_names, title_lines
from fastbatch.cli.reading.lines import TextFile

_DELIMITERS = "\t,;|"
# As much of a line as shows what kind it is.
_TELLING = 1 << 16


def read_delimited(text: TextFile, usual: str, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    """`usual` is the delimiter that the file's name suggests."""
    given = "\t" if options.delimiter in ("tab", "\\t") else options.delimiter
    if given is not None and len(given) != 1:
        raise ValueError("--delimiter takes one character, or 'tab'.")
    csv.field_size_limit(LONGEST_ROW)

    def delimiter_of(line: str) -> str:
        # A row of text may have more commas than it has fields.
        if sought.numbers and (plain := next((mark for mark in "\t" + usual if mark in _outside_quotes(line)), None)):
            return given or plain
        return given or max(usual + _DELIMITERS, key=_outside_quotes(line).count)

    top = [line[:_TELLING] for line in islice(text.lines(), MOST_TITLE_LINES)]
    cells = [next(csv.reader([line], delimiter=delimiter_of(line), skipinitialspace=True), []) for line in top]
    # Without a name to go by, a line that opens a quote may be the start of a row.
    closed = next((number for number, line in enumerate(top) if line.count('"') % 2), len(top))
    title = title_lines(text.path, cells if any(map(sought.is_among, cells)) else cells[:closed], sought)
    text = replace(text, skipped=text.skipped + title)
    first = next((line for line in text.lines() if line.strip(f' \n"{_DELIMITERS}')), "")
    delimiter, outside_quotes = delimiter_of(first), _outside_quotes(first)
    spaced = outside_quotes.count(delimiter) == outside_quotes.count(f"{delimiter} ") > 0
    filled = [row for row in cells[title:] if any(map(str.strip, row))]
    is_headed = has_header(text.path, filled[:2], sought, options.header)
    parse = partial(_parse, text, delimiter, spaced, is_headed)
    if options.quoting is not None or not any('"' in "".join(lines) for _, lines in text.chunks()):
        records = parse(options.quoting == "csv")
    else:
        records = parse(_is_quoted(parse, delimiter, is_headed))
    if (head := next(records, None)) is None:
        return iter(())
    names = head[1] if is_headed else numbered_names(len(head[1]))
    return blocks_of(text.path, names, records if is_headed else chain([head], records), "line")


def _outside_quotes(line: str) -> str:
    return "".join(parts[::2]) if len(parts := line.split('"')) % 2 else line


def _has_bare_quote(field: str) -> bool:
    """A writer that quotes would have quoted this field, and doubled the quotes in it."""
    return '"' in field and not (
        len(field) > 1 and field[0] == field[-1] == '"' and '"' not in field[1:-1].replace('""', "")
    )


def _is_quoted(parse: Callable[[bool], Records], delimiter: str, is_headed: bool) -> bool:
    has_bare_quotes, rows = False, 0
    try:
        for _, row in islice(parse(False), is_headed, None):
            has_bare_quotes = has_bare_quotes or any(map(_has_bare_quote, row))
            rows += 1
    except ValueError:
        return True
    try:
        quoted_rows = sum(1 for _ in parse(True)) - is_headed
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


def _parse(text: TextFile, delimiter: str, spaced: bool, is_headed: bool, quoted: bool) -> Records:
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(text.lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)
    header: list[str] = []
    line = text.skipped + 1
    try:
        for row in reader:
            # In a file of one column, "" is an empty text; a blank line has no field at all.
            if any(map(str.strip, row)) or (row == [""] and len(header) == 1):
                if is_headed and header and row[-1].lstrip("\ufeff") == header[-1] and _is_repeat(row, header):
                    raise ValueError(f"line {line} repeats the header, as when files are joined. Remove that line.")
                yield line, row if len(row) == len(header) or not header else _fitted(row, header, line, delimiter)
                header = header or row
            line = text.skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(
                f"the row at line {line} has a field that is longer than the limit of {LONGEST_ROW:,} characters. "
                "Cut it into several rows. If a stray quote begins it, pass --quoting none."
            ) from None
        raise ValueError(
            f"the row at line {line} has a quote that is not closed properly ({error}). "
            "Mend it, or pass --quoting none if quotes are ordinary text in this file."
        ) from None


def _fitted(row: list[str], header: list[str], line: int, delimiter: str) -> list[str]:
    width = len(header)
    if any(map(str.strip, (*header[len(row) :], *row[width:]))):
        raise ValueError(
            f"line {line} has {len(row)} fields separated by {delimiter!r}, and the first, "
            f"{delimiter.join(header)[:60]!r}, has {width}. Mend that line; or pass --skip-lines if "
            "something stands above the header, or --delimiter or --quoting if those were misjudged."
        )
    return row + [""] * (width - len(row))


def _is_repeat(row: list[str], header: list[str]) -> bool:
    return [field.lstrip("\ufeff") for field in row] == header
