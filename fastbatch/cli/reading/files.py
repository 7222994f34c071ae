"""The data files that both commands read, a block of rows at a time."""

import argparse
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fastbatch.cli.reading.blocks import BLOCK_BYTES, BLOCK_ROWS, Block, Sought, chunks, plain
from fastbatch.cli.reading.cells import read_delimited, read_workbook
from fastbatch.cli.reading.folders import ARROW, JSON, PARQUET, files_in
from fastbatch.cli.reading.json_files import read_json
from fastbatch.cli.reading.lines import TextFile, suffix_of
from fastbatch.cli.reading.sentences import has_a_word_a_line, read_sentences
from fastbatch.store.folders import load
from fastbatch.table.columns import Reordered, blocks
from fastbatch.table.table import Table, columns_in

FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet or .xlsx"
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?([eE][-+]?\d+)?\s*")
_NUMBERS_AT_ONCE, _LINES_LOOKED_AT = 1 << 18, 30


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
    """Gives one block at least."""
    if missing := [path for path in paths if not (path.is_file() or path.is_dir())]:
        raise ValueError(f"There is no file {missing[0]}. If it is a pipe, save its rows to a file first.")
    if options.skip_lines < 0:
        raise ValueError("--skip-lines must not be negative.")
    has_rows = False
    for given in paths:
        for path in files_in(given) if given.is_dir() else [given]:
            try:
                for block in _blocks_of(path, options, sought):
                    has_rows = True
                    yield block
            except (ValueError, OSError, EOFError, SyntaxError, TokenError, TypeError, pa.ArrowException) as error:
                raise ValueError(f"{path}: {error}") from None
    if not has_rows:
        raise ValueError(f"{paths[0]}: it has no rows.")


def _blocks_of(path: Path, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    suffix = suffix_of(path)
    if path.is_dir():
        table = load(path)
        for rows in blocks(len(table), BLOCK_ROWS):
            columns = {name: Reordered(column, rows) for name, column in columns_in(table).items()}
            yield Block(path, table.column_names, partial(_column, columns, table.column_names), rows.tolist(), "row")
    elif suffix in PARQUET:
        yield from _from_parquet(path, sought)
    elif suffix in ARROW:
        yield from _from_arrow(path, sought)
    elif suffix == ".npy":
        lengths = np.atleast_1d(np.load(path, mmap_mode="r", allow_pickle=False))
        for start in range(0, len(lengths), at_once := _NUMBERS_AT_ONCE if lengths.ndim == 1 else BLOCK_ROWS):
            some = np.array(lengths[start : start + at_once])
            values = Table({"length": some})["length"] if some.ndim == 1 and some.dtype.kind in "iu" else some.tolist()
            yield Block.of_values(path, "length", range(start, start + len(some)), values, "row")
    elif suffix in (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".numbers"):
        yield from read_workbook(path, options, sought)
    else:
        yield from _from_text(TextFile(path, options.encoding, options.skip_lines), options, sought)


def _from_text(text: TextFile, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    if suffix_of(text.path) in JSON:
        return read_json(text, options.key, sought)
    if options.conll or (options.conll is None and has_a_word_a_line(text, sought)):
        return read_sentences(text)
    if name := _bare_column(text, options, sought):
        return (Block.of_values(text.path, name, numbers, lines) for numbers, lines in chunks(text.records()))
    return read_delimited(text, options, sought)


def _bare_column(text: TextFile, options: argparse.Namespace, sought: Sought) -> str | None:
    """Names what each line holds, if the file has no header and no delimiter."""
    top = [line for _, line, _ in islice(text.records(), _LINES_LOOKED_AT)]
    if not top or plain(top[0]) in ("text", "length"):
        return None
    if not options.text and _NUMBER.fullmatch(top[0]) and 2 * len([*filter(_NUMBER.fullmatch, top)]) > len(top):
        return "length"
    if suffix_of(text.path) != ".txt" or options.text not in (None, ["text"]) or options.delimiter or sought.numbers:
        return None
    if not options.text and not any(map(str.isalpha, "".join(top[1:] or top))):
        raise ValueError("it holds numbers, but not one a line. Write them so, or pass --text text if they are text.")
    return "text"


def _column(columns: Any, names: list[str], number: int) -> Any:
    return columns[names[number]]


def _from_parquet(path: Path, sought: Sought) -> Iterator[Block]:
    # With a buffer, a row group is read a page at a time.
    with pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False) as file:
        schema, groups = file.schema_arrow, map(file.metadata.row_group, range(file.num_row_groups))
        widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        needed = pa.schema(map(schema.field, _needed(schema.names, sought)))
        batches = file.iter_batches(_rows_in_a_block(widest, needed), columns=needed.names, use_threads=False)
        yield from _from_batches(path, schema.names, batches)


def _from_arrow(path: Path, sought: Sought) -> Iterator[Block]:
    with pa.OSFile(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        needed = _needed(reader.schema.names, sought)
        yield from _from_batches(path, reader.schema.names, (batch.select(needed) for batch in batches))


def _needed(names: list[str], sought: Sought) -> list[int]:
    """Finds the sought columns, and those that decide how they count. Failing those, the first."""
    wanted = {*sought.given, "count", "labels", "tools"}
    return [
        index
        for index, name in enumerate(map(plain, names))
        if name in wanted or name.endswith("attention_mask") or index + 1 in sought.numbers
    ] or [*range(len(names))][:1]


def _rows_in_a_block(bytes_a_row: int, schema: pa.Schema) -> int:
    if all(map(pa.types.is_integer, schema.types)):
        return _NUMBERS_AT_ONCE
    return min(BLOCK_BYTES // (bytes_a_row + 1) + 1, BLOCK_ROWS)


def _from_batches(path: Path, names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
    start = 0
    for batch in filter(len, batches):
        size = _rows_in_a_block(batch.nbytes // len(batch), batch.schema)
        for rows in (batch.slice(offset, size) for offset in range(0, len(batch), size)):
            yield Block(path, names, partial(_column, Table(rows), names), range(start, start + len(rows)), "row")
            start += len(rows)
