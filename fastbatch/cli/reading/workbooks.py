"""A sheet of an Excel workbook."""

import argparse
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from fastbatch.cli.printing import tell
from fastbatch.cli.reading.blocks import Block, Sought
from fastbatch.cli.reading.headers import MOST_TITLE_LINES, Records, blocks_of, has_header, numbered_names, title_lines

WORKBOOKS, OTHER_WORKBOOKS = (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods", ".numbers")
# All of a workbook but its sheets is read into memory, with the texts of its cells.
_MOST_BYTES = 1 << 28


def read_workbook(path: Path, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist() if "sheets/" not in part.filename) > _MOST_BYTES:
                raise ValueError(f"its texts pass a workbook's limit of {_MOST_BYTES:,} bytes. Save it as CSV.")
        # It warns of styles that it does not know.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"it is no Excel workbook, or is damaged or locked ({error}). Save it as CSV.") from None
    with closing(book):
        yield from _blocks(path, _chosen_sheet(path, book, options.sheet, sought), options, sought)


def _chosen_sheet(path: Path, book: Any, name: str | None, sought: Sought) -> Any:
    """That which has a sought column nearest to its top. In a tie, one that is named for training, or the first."""
    if name is not None:
        if name not in book.sheetnames:
            raise ValueError(f"it has no sheet {name!r}. Give --sheet one of {book.sheetnames}.")
        return book[name]
    sheets = sorted(book.worksheets, key=lambda sheet: not sheet.title.lower().startswith("train"))
    # A sheet of notes may name a column too, further down.
    sheet = min(sheets, key=lambda one: _header_place(one, sought))
    if len(sheets) > 1:
        tell(f"reading the sheet {sheet.title!r} of {path}, which has {book.sheetnames}. --sheet chooses another.")
    return sheet


def _header_place(sheet: Any, sought: Sought) -> int:
    """How many rows of several cells stand above a sought name."""
    wide = 0
    for _, row in islice(_records(sheet), MOST_TITLE_LINES):
        if sought.is_among(row):
            return wide
        wide += sum(map(bool, row)) > 1
    return MOST_TITLE_LINES


def _records(sheet: Any) -> Records:
    sheet.reset_dimensions()  # Some programs write them wrongly.
    rows = sheet.iter_rows(values_only=True)
    return enumerate((["" if cell is None else str(cell) for cell in row] for row in rows), 1)


def _blocks(path: Path, sheet: Any, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    first = [row for _, row in islice(_records(sheet), options.skip_lines, options.skip_lines + MOST_TITLE_LINES)]
    below_title = islice(_records(sheet), options.skip_lines + title_lines(path, first, sought), None)
    records = (record for record in below_title if any(map(str.strip, record[1])))
    if not (top := [*islice(records, 2)]):
        return
    is_headed = has_header(path, [row for _, row in top], sought, options.header)
    names = top[0][1] if is_headed else numbered_names(max(map(len, first)))
    filled = ((place, row + [""] * (len(names) - len(row))) for place, row in chain(top[is_headed:], records))
    yield from blocks_of(path, names, filled, "row")
