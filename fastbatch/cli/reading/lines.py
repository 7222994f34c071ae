"""A file of text, compressed or not, as lines of a bounded length."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from fastbatch.cli.reading.blocks import LONGEST_ROW, Records, too_long

# pandas' manual names a Parquet file that is compressed inside `data.parquet.gzip`.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".gzip": "gzip", ".zstd": "zstd"}


def suffix_of(path: Path) -> str:
    """Gives the suffix of a file's format, before any of compression."""
    return (path.with_suffix("") if path.suffix.lower() in (*_COMPRESSIONS, ".snappy") else path).suffix.lower()


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    skipped: int

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        """Opens it below the skipped lines."""
        try:
            with (
                pa.input_stream(self.path, _COMPRESSIONS.get(self.path.suffix.lower()), 1 << 16) as stream,
                io.TextIOWrapper(stream, self.encoding) as file,
            ):
                for _ in islice(_lines(file, 1), self.skipped):
                    pass
                yield file
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"it cannot be read as {self.encoding} text ({error}). Name its encoding, as in --encoding cp1252 or "
                "--encoding utf-16. End a workbook's name in .xlsx, and a compressed file's in .gz, .bz2, .zst or .lz4."
            ) from None

    def lines(self) -> Iterator[str]:
        with self.opened() as file:
            yield from _lines(file, self.skipped + 1)

    def records(self) -> Records:
        """Gives the lines that are not blank, without their ends."""
        numbered = enumerate(self.lines(), self.skipped + 1)
        return ((number, line.removesuffix("\n"), len(line)) for number, line in numbered if not line.isspace())


def _lines(file: TextIO, first: int) -> Iterator[str]:
    for number in count(first):
        if not (line := file.readline(LONGEST_ROW + 1)):
            return
        if len(line) > LONGEST_ROW and not line.endswith("\n"):
            raise too_long(f"line {number}")
        if "\0" in line:
            raise ValueError(f"line {number} holds NUL. Remove it, or name the encoding, as in --encoding utf-16-le.")
        yield line
