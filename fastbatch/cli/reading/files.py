"""The data files that both commands read, a block of rows at a time."""

import argparse
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fastbatch.cli.reading.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Sought, of_one_column
from fastbatch.cli.reading.folders import ARROW, files_in, is_parquet, is_saved_table
from fastbatch.cli.reading.text_files import read_text
from fastbatch.cli.reading.workbooks import OTHER_WORKBOOKS, WORKBOOKS, read_workbook
from fastbatch.store.folders import load
from fastbatch.table.columns import Column, Reordered, blocks
from fastbatch.table.table import Table, columns_in

FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet or .xlsx"
_ARROW_FILE_MAGIC = b"ARROW1"
_NUMBERS_AT_ONCE = 1 << 18


def add_file_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the file")
    group.add_argument(
        "--text", nargs="+", metavar="COLUMN", help="one column of text, or two for pairs; by name, or by number from 1"
    )
    group.add_argument("--encoding", default="utf-8-sig", help="default: UTF-8")
    group.add_argument("--delimiter", help="one character, or 'tab'; default: the one in the header")
    group.add_argument("--quoting", choices=["csv", "none"], help="whether quotes enclose fields; default: what fits")
    group.add_argument("--skip-lines", type=int, default=0, metavar="N", help="lines to skip above the header")
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns"
    )
    group.add_argument("--conll", action=argparse.BooleanOptionalAction, help="whether a line is a word with its tags")
    group.add_argument("--key", nargs="+", help="in JSON, the keys that lead to the rows; default: where they are")
    group.add_argument("--sheet", metavar="NAME", help="in a workbook; default: the first that has the columns")


def read_blocks(paths: Sequence[Path], options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    """One block at least."""
    if missing := [path for path in paths if not path.exists()]:
        raise ValueError(f"There is no file {missing[0]}.")
    if options.skip_lines < 0:
        raise ValueError("--skip-lines must not be negative.")
    has_rows = False
    for given in paths:
        for path in files_in(given) if given.is_dir() and not is_saved_table(given) else [given]:
            try:
                for block in _blocks_of(path, options, sought):
                    has_rows = True
                    yield block
            except (ValueError, OSError, EOFError, SyntaxError, TokenError, TypeError) as error:
                raise ValueError(f"{path}: {error}") from None
            except pa.ArrowException as error:
                raise ValueError(f"{path}: Arrow cannot read it ({error}).") from None
    if not has_rows:
        raise ValueError(f"{paths[0]}: it has no rows.")


def _blocks_of(path: Path, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    if path.is_dir():
        table = load(path)
        for rows in blocks(len(table), BLOCK_ROWS):
            columns: dict[str, Column] = {name: Reordered(column, rows) for name, column in columns_in(table).items()}
            yield Block(path, table.column_names, partial(_column, columns, table.column_names), rows.tolist(), "row")
    elif is_parquet(path):
        yield from _from_parquet(path, sought)
    elif path.suffix.lower() in ARROW:
        yield from _from_arrow(path, sought)
    elif path.suffix.lower() == ".npy":
        lengths = np.atleast_1d(np.load(path, mmap_mode="r", allow_pickle=False))
        for start in range(0, len(lengths), at_once := _NUMBERS_AT_ONCE if lengths.ndim == 1 else BLOCK_ROWS):
            some = np.array(lengths[start : start + at_once])
            values = Table({"length": some})["length"] if some.ndim == 1 and some.dtype.kind in "iu" else some.tolist()
            yield of_one_column(path, "length", values, range(start, start + len(some)), "row")
    elif path.suffix.lower() in WORKBOOKS:
        yield from read_workbook(path, options, sought)
    elif path.suffix.lower() in OTHER_WORKBOOKS:
        raise ValueError("it is a workbook of a kind that is not read. Save it as .xlsx or as CSV.")
    elif path.is_file():
        yield from read_text(path, path, options, sought)
    else:
        with tempfile.TemporaryDirectory() as folder:  # Windows cannot open a temporary file a second time.
            with path.open("rb") as pipe, open(kept := Path(folder, "kept"), "wb") as file:
                shutil.copyfileobj(pipe, file)
            yield from read_text(path, kept, options, sought)


def _column(columns: Any, names: list[str], number: int) -> Sequence[Any]:
    column: Sequence[Any] = columns[names[number]]
    return column


def _from_parquet(path: Path, sought: Sought) -> Iterator[Block]:
    # With a buffer, a row group is read a page at a time.
    with pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False) as file:
        names, groups = file.schema_arrow.names, map(file.metadata.row_group, range(file.num_row_groups))
        widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        chosen = [*map(file.schema_arrow.field, sought.needed(names))]
        rows = _rows_in_a_block(widest, [field.type for field in chosen])
        batches = file.iter_batches(rows, columns=[field.name for field in chosen], use_threads=False)
        yield from _from_batches(path, names, batches)


def _from_arrow(path: Path, sought: Sought) -> Iterator[Block]:
    with pa.OSFile(str(path)) as file:
        is_stream = file.read_at(len(_ARROW_FILE_MAGIC), 0) != _ARROW_FILE_MAGIC
        file.seek(0)
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        names = reader.schema.names
        chosen = sought.needed(names)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from _from_batches(path, names, (piece for batch in batches for piece in _cut(batch.select(chosen))))


def _rows_in_a_block(bytes_a_row: int, types: list[pa.DataType]) -> int:
    if all(map(pa.types.is_integer, types)):
        return _NUMBERS_AT_ONCE
    return min(BLOCK_BYTES // (bytes_a_row + 1) + 1, BLOCK_ROWS)


def _cut(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    rows = _rows_in_a_block(batch.nbytes // max(batch.num_rows, 1), batch.schema.types)
    return (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))


def _from_batches(path: Path, names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
    start = 0
    for batch in filter(len, batches):
        yield Block(path, names, partial(_column, Table(batch), names), range(start, start + len(batch)), "row")
        start += len(batch)
