"""The data files that both commands read."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fastbatch.cli.delimited import read_delimited
from fastbatch.store.folders import load
from fastbatch.table.table import Table

FORMATS = "TSV, CSV, JSON Lines or Parquet"
_MISSING = object()
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?\s*")


@dataclass
class DataFile:
    """Named columns, and where each row stands in the file."""

    path: Path
    names: list[str]
    values: Callable[[int], Sequence[Any]]
    lines: Sequence[int] | None = None

    def has(self, name: str) -> bool:
        return bool(self._matches(name))

    def _matches(self, name: str) -> list[int]:
        exact = [i for i, own in enumerate(self.names) if own == name]
        return exact or [i for i, own in enumerate(self.names) if own.strip().casefold() == name.strip().casefold()]

    def column(self, name: str, flag: str) -> Sequence[Any]:
        """The column of that name, in any letter case."""
        matches = self._matches(name)
        if not matches:
            raise ValueError(
                f"{self.path} has no column {name!r}; its first row names {[own[:40] for own in self.names[:20]]}. "
                f"Give one of those to {flag}. If that row is not the header, add one or pass --skip-lines."
            )
        if len(matches) > 1:
            raise ValueError(f"{self.path} has {len(matches)} columns called {name!r}. Rename all but one.")
        return self.values(matches[0])

    def place(self, name: str, row: int) -> str:
        return f"{self.path}, column {name!r}, " + (f"row {row}" if self.lines is None else f"line {self.lines[row]}")

    def filled(self, name: str, flag: str) -> list[Any]:
        values = list(self.column(name, flag))
        for row, value in enumerate(values):
            if value is None or value is _MISSING:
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


def add_file_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the file")
    group.add_argument("--text", nargs="+", metavar="COLUMN", help="one text column, or two for pairs")
    group.add_argument("--encoding", default="utf-8-sig", help="default: UTF-8")
    group.add_argument("--delimiter", help="one character, or 'tab'; default: the one in the header")
    group.add_argument("--quoting", choices=["csv", "none"], help="whether quotes enclose fields; default: what fits")
    group.add_argument("--skip-lines", type=int, default=0, metavar="N", help="lines to skip above the header")


def read_file(options: argparse.Namespace) -> DataFile:
    path: Path = options.file
    suffix = path.suffix.lower()
    if options.text and len(options.text) > 2:
        raise ValueError(f"--text takes one or two columns, not {len(options.text)}.")
    if not path.exists():
        raise ValueError(f"There is no file {path}.")
    if path.is_dir():
        return _from_table(path, load(path))
    try:
        if suffix in (".parquet", ".pq"):
            return _from_table(path, Table(pyarrow.parquet.read_table(path)))
        if suffix == ".npy":
            lengths = np.load(path, allow_pickle=False)
            return DataFile(path, ["length"], lambda _: np.atleast_1d(lengths).tolist())
        return _from_text(path, _text_of(path, options), options)
    except (ValueError, EOFError, RecursionError, SyntaxError, TokenError, TypeError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from None


def _from_table(path: Path, table: Table) -> DataFile:
    return DataFile(path, table.column_names, lambda i: table[table.column_names[i]])


def _text_of(path: Path, options: argparse.Namespace) -> str:
    try:
        text = path.read_text(options.encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"it cannot be read as {options.encoding} text ({error}). If it is compressed or a spreadsheet, save it "
            "as plain CSV; otherwise name its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None
    if "\0" in text:
        raise ValueError(
            "it holds NUL characters, so it is not UTF-8 text. Name its encoding, as in --encoding utf-16-le."
        )
    if options.skip_lines < 0:
        raise ValueError("--skip-lines must not be negative.")
    return "".join(text.split("\n", options.skip_lines)[options.skip_lines :])


def _from_text(path: Path, text: str, options: argparse.Namespace) -> DataFile:
    suffix = path.suffix.lower()
    numbered = [(n, line) for n, line in enumerate(text.split("\n"), options.skip_lines + 1) if line.strip()]
    if not numbered:
        raise ValueError("it has no rows.")
    lines, first = [number for number, _ in numbered], numbered[0][1].strip()
    if not options.text and _NUMBER.fullmatch(numbered[0][1]) and _NUMBER.fullmatch(numbered[-1][1]):
        return DataFile(path, ["length"], lambda _: [line for _, line in numbered], lines)
    if suffix in (".jsonl", ".ndjson", ".json"):
        if first.startswith("[") and (suffix == ".json" or first == "[" or len(numbered) == 1):
            return _from_json(path, _parsed(text, options.skip_lines + 1), None)
        return _from_json(path, [_parsed(line, number) for number, line in numbered], lines)
    has_header = first.casefold() in ("text", "length")
    if suffix == ".txt" and options.text in (None, ["text"]) and not options.delimiter and not has_header:
        if not options.text and not any(any(map(str.isalpha, line)) for _, line in numbered[1:] or numbered):
            raise ValueError(
                "it holds numbers, but not one a line. Write them so, or pass --text text if they are text."
            )
        return DataFile(path, ["text"], lambda _: [line for _, line in numbered], lines)

    delimiter = "\t" if options.delimiter in ("tab", "\\t") else options.delimiter
    if delimiter is not None and len(delimiter) != 1:
        raise ValueError("--delimiter takes one character, or 'tab'.")
    usual = "," if suffix == ".csv" else "\t"
    records = read_delimited(text, usual, delimiter, options.quoting, options.skip_lines)
    if not records.rows:
        raise ValueError("it has no rows below its header.")
    return DataFile(path, records.header, lambda i: [row[i] for row in records.rows], records.lines)


def _parsed(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {first_line + error.lineno - 1} is not JSON ({error.msg}). "
            "Give one array of rows, or one whole object on each line; pass --skip-lines for a title above them."
        ) from None


def _from_json(path: Path, rows: list[Any], lines: list[int] | None) -> DataFile:
    if not rows:
        raise ValueError("it has no rows.")
    if not isinstance(rows[0], dict):
        return DataFile(path, ["input_ids" if isinstance(rows[0], list) else "length"], lambda _: rows, lines)
    for position, row in enumerate(rows):
        if not isinstance(row, dict):
            where = f"row {position}" if lines is None else f"line {lines[position]}"
            raise ValueError(f"{where} is not an object like the first. Mend or remove it.")
    names = list(dict.fromkeys(name for row in rows for name in row))
    return DataFile(path, names, lambda i: [row.get(names[i], _MISSING) for row in rows], lines)
