"""Which kind of text a file is, and the kinds that have no header: a text or a length on each line, and CoNLL-U."""

import argparse
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, groupby, islice
from pathlib import Path

from fastbatch.cli.reading.blocks import Block, Sought, in_blocks, of_one_column
from fastbatch.cli.reading.delimited import read_delimited
from fastbatch.cli.reading.json_files import JSON, read_json
from fastbatch.cli.reading.lines import TextFile, suffix_of

_NUMBER = re.compile(r"\s*[-+]?\d+(\.\d*)?([eE][-+]?\d+)?\s*")
_CONLLU_WORD = re.compile(r"\d+\t([^\t]*)\t")


def read_text(path: Path, stored: Path, options: argparse.Namespace, sought: Sought) -> Iterator[Block]:
    text, suffix = TextFile(path, stored, options.encoding, options.skip_lines), suffix_of(path)
    if suffix in JSON:
        return read_json(text, options.key, sought)
    if suffix == ".conllu":
        return _sentences(text)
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


def _sentences(text: TextFile) -> Iterator[Block]:
    """Each has its words for its text. Comments, and the lines of contractions and of empty nodes, are no words."""

    def sized() -> Iterator[tuple[tuple[int, str], int]]:
        for _, lines in groupby(enumerate(text.lines(), text.skipped + 1), lambda line: line[1].isspace()):
            if words := [(number, word[1]) for number, line in lines if (word := _CONLLU_WORD.match(line))]:
                sentence = " ".join(word for _, word in words)
                yield (words[0][0], sentence), len(sentence)

    for block in in_blocks(sized()):
        numbers, sentences = zip(*block, strict=True)
        yield of_one_column(text.path, "text", sentences, numbers)
