"""Which kind of text a file is, and the kinds that have no header: a text or a length on each line."""

import argparse
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from fastbatch.cli.reading.blocks import Block, Sought, of_one_column
from fastbatch.cli.reading.delimited import read_delimited
from fastbatch.cli.reading.json_files import JSON, read_json
from fastbatch.cli.reading.lines import TextFile, suffix_of
from fastbatch.cli.reading.sentences import has_a_word_a_line, read_sentences

_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?([eE][-+]?\d+)?\s*")


def read_text(path: Path, stored: Path, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    text, suffix = TextFile(path, stored, options.encoding, options.skip_lines), suffix_of(path)
    if suffix in JSON:
        return read_json(text, options.key, sought)
    if options.conll or (options.conll is None and has_a_word_a_line(text, sought)):
        return read_sentences(text)
    lines = chain.from_iterable(lines for _, lines in text.filled_chunks())
    if not (first := next(lines, "").strip()):
        return iter(())
    if not options.text and _NUMBER.fullmatch(first) and _NUMBER.fullmatch(deque(text.filled_chunks(), 1)[0][1][-1]):
        return _one_a_line(text, "length")
    has_header = first.casefold() in ("text", "length")
    if (
        suffix == ".txt"
        and options.text in (None, ["text"])
        and not (options.delimiter or has_header or sought.numbers)
    ):
        later = chain([*islice(lines, 1)] or [first], lines)
        if not options.text and not any(any(map(str.isalpha, line)) for line in later):
            raise ValueError(
                "it holds numbers, but not one a line. Write them so, or pass --text text if they are text."
            )
        return _one_a_line(text, "text")
    return read_delimited(text, "," if suffix == ".csv" else "\t", options, sought)


def _one_a_line(text: TextFile, name: str) -> Iterator[Block]:
    return (of_one_column(text.path, name, lines, numbers) for numbers, lines in text.filled_chunks())
