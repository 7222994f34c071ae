"""Rows of cells, from CSV, TSV or a workbook, below a title and a header if they have those."""

import argparse
import csv
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, Final

from fastbatch.cli.printing import tell
from fastbatch.cli.reading.blocks import LONGEST_ROW, Block, Records, Sought, chunks, too_long
from fastbatch.cli.reading.lines import TextFile, suffix_of

_DELIMITERS = "\t,;|"
# A header is looked for among this many lines, and in this many characters of each.
_TOP_LINES, _TOP_CHARACTERS = 30, 1 << 16
_USUAL_NAMES = frozenset({"text", "label", "id", "index", "length", "prompt", "question", "sentence", "sentence1"})
# A field as a writer of CSV leaves it: without quotes, or between them with its own doubled.
_WELL_QUOTED = re.compile(r'[^"]*|"[^"]*(""[^"]*)*"')
# All of a workbook but its sheets is read into memory, with the texts of its cells.
_MOST_BYTES = 1 << 28


def read_delimited(text: TextFile, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    given = "\t" if options.delimiter in ("tab", "\\t") else options.delimiter
    if given is not None and len(given) != 1:
        raise ValueError("--delimiter takes one character, or 'tab'.")
    csv.field_size_limit(LONGEST_ROW)
    usual = "," if suffix_of(text.path) == ".csv" else "\t"

    def delimiter_of(line: str) -> str:
        # Without a header it is a row of text, which may have more commas than it has fields.
        likely = [mark for mark in "\t" + usual if sought.numbers and mark in _outside_quotes(line)]
        return given or (likely[0] if likely else max(usual + _DELIMITERS, key=_outside_quotes(line).count))

    top = [line[:_TOP_CHARACTERS] for line in islice(text.lines(), _TOP_LINES)]
    cells = [next(csv.reader([line], delimiter=delimiter_of(line), skipinitialspace=True), []) for line in top]
    if not any(map(sought.is_among, cells)):  # Then a line that opens a quote may be the start of a row.
        cells = cells[: next((number for number, line in enumerate(top) if line.count('"') % 2), None)]
    text = replace(text, skipped=text.skipped + _title_rows(text.path, cells, sought))
    first = next((line for line in text.lines() if line.strip(f' \n"{_DELIMITERS}')), "")
    delimiter, outside_quotes = delimiter_of(first), _outside_quotes(first)
    is_spaced = outside_quotes.count(delimiter) == outside_quotes.count(f"{delimiter} ") > 0
    parse = partial(_parse, text, delimiter, is_spaced)
    is_quoted = options.quoting == "csv" if options.quoting else delimiter != "\t" or _is_quoted_tsv(parse)
    return _blocks(text.path, parse(is_quoted), options.header, sought, "line")


def _outside_quotes(line: str) -> str:
    return "".join(parts[::2]) if len(parts := line.split('"')) % 2 else line


def _is_quoted_tsv(parse: Callable[[bool], Records]) -> bool:
    """TSV is often written without quoting. Its quotes are text if one stands where no writer of CSV would put it."""
    rows, bare_line = 0, 0
    try:
        for line, row, _ in parse(False):
            rows += 1
            if not bare_line and not all(_WELL_QUOTED.fullmatch(field) for field in row if '"' in field):
                bare_line = line
    except ValueError:
        return True
    if not bare_line:
        return True
    try:
        if sum(1 for _ in parse(True)) == rows:
            return False
    except ValueError:
        return False
    raise ValueError(
        f"its quotes can be read in two ways from line {bare_line} on: "
        "as text (pass --quoting none), or as enclosing line breaks (pass --quoting csv)."
    )


def _parse(text: TextFile, delimiter: str, is_spaced: bool, is_quoted: bool) -> Records:
    """Gives the rows that are not blank, each as wide as the first."""
    quoting: Final = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(text.lines(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=is_spaced)
    first: list[str] = []
    line = text.skipped + 1
    try:
        for row in reader:
            # In a file of one column, "" is an empty text; a blank line has no field at all.
            if any(map(str.strip, row)) or (row == [""] and len(first) == 1):
                first = first or row
                if len(row) != len(first) and any(map(str.strip, first[len(row) :] + row[len(first) :])):
                    raise ValueError(
                        f"line {line} has {len(row)} fields separated by {delimiter!r}, and the first, "
                        f"{delimiter.join(first)[:60]!r}, has {len(first)}. Mend that line; or pass --skip-lines if "
                        "something stands above the header, or --delimiter or --quoting if those were misjudged."
                    )
                yield line, row + [""] * (len(first) - len(row)), sum(map(len, row))
            line = text.skipped + reader.line_num + 1
    except csv.Error as error:
        fault = f"the row at line {line} has a quote that is not closed properly ({error}). Mend it."
        if "field limit" in str(error):
            fault = str(too_long(f"the row at line {line} has a field that"))
        raise ValueError(f"{fault} If quotes are ordinary text in this file, pass --quoting none.") from None


def read_workbook(path: Path, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist() if "sheets/" not in part.filename) > _MOST_BYTES:
                raise ValueError(f"its texts pass a workbook's limit of {_MOST_BYTES:,} bytes. Save it as CSV.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of styles that it does not know.
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, openpyxl.utils.exceptions.InvalidFileException) as error:
        raise ValueError(f"it is no .xlsx workbook, or is damaged or locked ({error}). Save it as CSV.") from None
    with closing(book):
        sheet = _chosen_sheet(path, book, options.sheet, sought)
        top = [*islice(_rows_of(sheet), options.skip_lines, options.skip_lines + _TOP_LINES)]
        skipped, width = options.skip_lines + _title_rows(path, top, sought), max(map(len, top), default=0)
        records = (
            (number, row + [""] * (width - len(row)), sum(map(len, row)))
            for number, row in enumerate(_rows_of(sheet), 1)
            if number > skipped and any(map(str.strip, row))
        )
        yield from _blocks(path, records, options.header, sought, "row")


def _chosen_sheet(path: Path, book: Any, name: str | None, sought: Sought) -> Any:
    """Picks the sheet with a sought column nearest to its top. In a tie, one named for training, or the first."""
    if name is not None:
        if name not in book.sheetnames:
            raise ValueError(f"it has no sheet {name!r}. Give --sheet one of {book.sheetnames}.")
        return book[name]

    def wide_rows_above_header(sheet: Any) -> int:
        """A sheet of notes may name a column too, further down."""
        top = [*islice(_rows_of(sheet), _TOP_LINES)]
        above = [*takewhile(lambda row: not sought.is_among(row), top)]
        return _TOP_LINES if above == top else sum(sum(map(bool, row)) > 1 for row in above)

    sheets = sorted(book.worksheets, key=lambda sheet: not sheet.title.lower().startswith("train"))
    sheet = min(sheets, key=wide_rows_above_header)
    if len(sheets) > 1:
        tell(f"reading the sheet {sheet.title!r} of {path}, which has {book.sheetnames}. --sheet chooses another.")
    return sheet


def _rows_of(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write them wrongly.
    return (["" if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True))


def _title_rows(path: Path, rows: list[list[str]], sought: Sought) -> int:
    """Counts the first rows that stand above the header."""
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


def _has_header(path: Path, first: list[str], second: list[str], sought: Sought) -> bool:
    """Judges by the first two rows. Only a file whose columns are all given by number may lack a header."""
    if not sought.numbers or sought.is_among(first):
        return True
    first = [cell.strip().casefold() for cell in first]
    if all(str(number) in first for number in sought.numbers):
        raise ValueError(f"its first row holds {min(sought.numbers)}, perhaps as a name. Pass --header or --no-header.")
    heads_numbers = any(a.isidentifier() and b.strip().isdigit() for a, b in zip(first, second, strict=False))
    if heads_numbers or not _USUAL_NAMES.isdisjoint(first):
        tell(f"the first row of {path} is taken for its header. If it is a row, pass --no-header.")
        return True
    tell(f"the first row of {path} counts as a row. If it is a header, pass --header.")
    return False


def _blocks(path: Path, records: Records, is_headed: bool | None, sought: Sought, unit: str) -> Iterator[Block]:
    if not (top := [*islice(records, 2)]):
        return
    first = top[0][1]
    if is_headed is None:
        is_headed = _has_header(path, first, top[-1][1], sought)
    for places, rows in chunks(chain(top[1:] if is_headed else top, records)):
        for place, row in zip(places, rows, strict=True):
            if is_headed and row[0].lstrip("\ufeff") == first[0] and row[1:] == first[1:]:
                raise ValueError(f"{unit} {place} repeats the header, as when files are joined. Remove that {unit}.")
        yield Block.of_lists(path, first if is_headed else None, places, rows, unit)
