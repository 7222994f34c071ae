"""Files of text, compressed or not: JSON, JSON Lines, CSV, TSV, and a text or a length on each line."""

import argparse
import io
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from fastbatch.cli.blocks import BLOCK_BYTES, MISSING, Block, in_blocks
from fastbatch.cli.delimited import LONGEST_ROW, read_delimited

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
JSON = ".jsonl", ".ndjson", ".json"
_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?\s*")
_AFTER_AN_ITEM, _SPACE = re.compile(r"\s*([,\]])\s*"), re.compile(r"\s*")
_ONE_SHAPE = "Give one array of rows, or one whole object on each line; pass --skip-lines for a title above them."


def suffix_of(path: Path) -> str:
    """That of its format, before any of compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


@dataclass
class _Text:
    """It may be read several times. `stored` differs from `path` for a pipe, which could not be."""

    path: Path
    stored: Path
    encoding: str
    skipped: int

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        try:
            with (
                pa.input_stream(self.stored, COMPRESSIONS.get(self.path.suffix.lower()), 1 << 16) as stream,
                io.TextIOWrapper(stream, self.encoding) as file,
            ):
                deque(islice(file, self.skipped), 0)
                yield file
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"it cannot be read as {self.encoding} text ({error}). Name its encoding, as in --encoding cp1252 or "
                f"--encoding utf-16. Save a spreadsheet as CSV, and end a compressed file's name in {[*COMPRESSIONS]}."
            ) from None

    def lines(self) -> Iterator[str]:
        with self.opened() as file:
            for line in file:
                if "\0" in line:
                    raise ValueError(
                        "it holds NUL characters, so it is not UTF-8 text. "
                        "Name its encoding, as in --encoding utf-16-le."
                    )
                yield line

    def numbered(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank."""
        lines = enumerate(self.lines(), self.skipped + 1)
        return ((number, line.removesuffix("\n")) for number, line in lines if line.strip())


def read_text(path: Path, stored: Path, options: argparse.Namespace) -> Iterator[Block]:
    if options.skip_lines < 0:
        raise ValueError("--skip-lines must not be negative.")
    text, suffix = _Text(path, stored, options.encoding, options.skip_lines), suffix_of(path)
    with text.opened() as file:
        head = file.read(BLOCK_BYTES).strip()
    first, _, others = head.partition("\n")
    if suffix in JSON and first.startswith("[") and "\0" not in head:
        is_one_line = not others and next(islice(text.numbered(), 1, None), None) is None if suffix != ".json" else True
        if is_one_line or first.strip() in ("[", "[{"):
            return _from_json(path, _items_of_array(text), "row")
    if not (first := next(text.numbered(), (0, ""))[1].strip()):
        return iter(())
    if not options.text and _NUMBER.fullmatch(first) and _NUMBER.fullmatch(deque(text.numbered(), 1)[0][1]):
        return _one_a_line(text, "length")
    if suffix in JSON:
        return _from_json(path, ((n, _parsed(line, n), len(line)) for n, line in text.numbered()), "line")
    has_header = first.casefold() in ("text", "length")
    if suffix == ".txt" and options.text in (None, ["text"]) and not options.delimiter and not has_header:
        later = (line for _, line in islice(text.numbered(), 1, None))
        if not options.text and not any(any(map(str.isalpha, line)) for line in chain([next(later, first)], later)):
            raise ValueError(
                "it holds numbers, but not one a line. Write them so, or pass --text text if they are text."
            )
        return _one_a_line(text, "text")
    return _from_delimited(text, "," if suffix == ".csv" else "\t", options)


def _at(rows: list[Any], key: int | str) -> list[Any]:
    return [row[key] for row in rows] if isinstance(key, int) else [row.get(key, MISSING) for row in rows]


def _one_a_line(text: _Text, name: str) -> Iterator[Block]:
    for block in in_blocks((numbered, len(numbered[1])) for numbered in text.numbered()):
        yield Block(text.path, [name], partial(_at, [[line] for _, line in block]), _at(block, 0))


def _from_delimited(text: _Text, usual: str, options: argparse.Namespace) -> Iterator[Block]:
    delimiter = "\t" if options.delimiter in ("tab", "\\t") else options.delimiter
    if delimiter is not None and len(delimiter) != 1:
        raise ValueError("--delimiter takes one character, or 'tab'.")
    records = read_delimited(text.lines, usual, delimiter, options.quoting, text.skipped)
    _, header = next(records, (0, []))
    for block in in_blocks((record, sum(map(len, record[1]))) for record in records):
        yield Block(text.path, header, partial(_at, _at(block, 1)), _at(block, 0))


def _parsed(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON ({error.msg}). {_ONE_SHAPE}") from None


def _items_of_array(text: _Text) -> Iterator[tuple[int, Any, int]]:
    """Each with its number and its size. Arrow and the standard library would read the whole array at once."""
    decode, number, line = json.JSONDecoder().raw_decode, 0, text.skipped + 1
    with text.opened() as file:
        buffer = file.read(BLOCK_BYTES)
        at, end_mark = buffer.index("[") + 1, ","
        if buffer[at:].strip() == "]":
            return
        while end_mark == ",":
            try:
                space = _SPACE.match(buffer, at)
                item, end = decode(buffer, space.end() if space else at)
                if not (after := _AFTER_AN_ITEM.match(buffer, end)):
                    raise json.JSONDecodeError("Expecting ',' or ']'", buffer, end)
            except json.JSONDecodeError as error:
                if len(buffer) - at > LONGEST_ROW or not (more := file.read(BLOCK_BYTES)):
                    raise ValueError(
                        f"line {line + error.lineno - 1} is not JSON ({error.msg}). {_ONE_SHAPE}"
                    ) from None
                line, buffer, at = line + buffer.count("\n", 0, at), buffer[at:] + more, 0
                continue
            yield number, item, end - at
            number, at, end_mark = number + 1, after.end(), after[1]
        if buffer[at:] or any(rest.strip() for rest in file):
            raise ValueError(f"line {line + buffer.count(chr(10), 0, at)} is not JSON (Extra data). {_ONE_SHAPE}")


def _from_json(path: Path, rows: Iterable[tuple[int, Any, int]], unit: str) -> Iterator[Block]:
    kind: type | None = None
    for block in in_blocks(((place, row), size) for place, row, size in rows):
        places, values = _at(block, 0), _at(block, 1)
        kind = kind or type(values[0])
        if kind is not dict:
            name = "input_ids" if kind is list else "length"
            yield Block(path, [name], partial(_at, [[value] for value in values]), places, unit)
            continue
        for place, row in block:
            if not isinstance(row, dict):
                raise ValueError(f"{unit} {place} is not an object like the first. Mend or remove it.")
        names = list(dict.fromkeys(chain.from_iterable(values)))
        yield Block(path, names, partial(_named, values, names), places, unit)


def _named(rows: list[Any], names: list[str], column: int) -> list[Any]:
    return _at(rows, names[column])
