"""A file of text, compressed or not, as lines of a bounded length."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from fastbatch.cli.reading.blocks import BLOCK_BYTES, LONGEST_ROW, too_long

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
# In characters. Much longer strings get fresh pages from the system, which takes a tenth of a report's time.
_PIECE = 1 << 14


def suffix_of(path: Path) -> str:
    """That of its format, before any of compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


@dataclass(frozen=True)
class TextFile:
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
                for number in range(1, self.skipped + 1):
                    if not (line := file.readline(LONGEST_ROW + 1)):
                        break
                    if len(line.removesuffix("\n")) > LONGEST_ROW:
                        raise too_long(f"line {number}")
                yield file
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"it cannot be read as {self.encoding} text ({error}). Name its encoding, as in --encoding cp1252 or "
                f"--encoding utf-16. End a workbook's name in .xlsx, and a compressed file's in {[*COMPRESSIONS]}."
            ) from None

    def head(self) -> str:
        with self.opened() as file:
            return _without_nul(file.read(BLOCK_BYTES))

    def chunks(self) -> Iterator[tuple[int, list[str]]]:
        """Some whole lines without their ends, and the number of the first."""
        number, size, lines = self.skipped + 1, 0, list[str]()
        with self.opened() as file:
            while piece := file.read(_PIECE) + file.readline(LONGEST_ROW + 1):
                lines += _without_nul(piece).removesuffix("\n").split("\n")
                if len(lines[-1]) > LONGEST_ROW:
                    raise too_long(f"line {number + len(lines) - 1}")
                if (size := size + len(piece)) >= BLOCK_BYTES:
                    yield number, lines
                    number, size, lines = number + len(lines), 0, []
        if lines:
            yield number, lines

    def filled_chunks(self) -> Iterator[tuple[Sequence[int], list[str]]]:
        """The lines that are not blank, with the number of each."""
        for first, lines in self.chunks():
            if all(map(str.strip, lines)):
                yield range(first, first + len(lines)), lines
            elif numbers := [number for number, line in enumerate(lines, first) if line.strip()]:
                yield numbers, [lines[number - first] for number in numbers]

    def lines(self) -> Iterator[str]:
        return (f"{line}\n" for _, lines in self.chunks() for line in lines)


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError(
            "it holds NUL characters, so it is not UTF-8 text. Name its encoding, as in --encoding utf-16-le."
        )
    return text
