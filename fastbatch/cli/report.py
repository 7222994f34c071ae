"""fastbatch report: what it measures in a file's rows, to show what each strategy would waste."""

import argparse
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from fastbatch._core.arguments import Int64s
from fastbatch._core.buffers import MAX_LENGTH
from fastbatch._core.lists import rank_of
from fastbatch.cli.counting import Texts, named_tokenizer
from fastbatch.cli.printing import tell
from fastbatch.cli.reading.blocks import NO_HEADER, Block, Sought, plain
from fastbatch.cli.reading.files import FORMATS, add_file_options, read_blocks
from fastbatch.reporting.savings import Measured, measured_ids, report_on
from fastbatch.table.columns import Column
from fastbatch.table.lengths import lengths_of
from fastbatch.table.parts import Part, mask_of, token_columns
from fastbatch.table.sources import source_of
from fastbatch.table.table import Table

_NUMBER = re.compile(r"\s*\+?\d{1,30}(\.\d+)?([eE][-+]?\d\d?)?\s*")
# 1.000 is one in some countries and a thousand in others.
_GROUPED = re.compile(r"\s*\d{1,3}\.000\s*")
# The columns that are measured unless the user names others. Answers follow "prompt" if there is such a column.
_USUAL_STORED = ["input_ids"], ["length"]
_USUAL_TEXTS = ["text"], ["messages"], ["conversations"], ["prompt", "completion"]
_USUAL_ANSWERS = ["chosen", "rejected"], ["completions"]
_MOST_COUNTED = 1 << 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = (
        f"{FORMATS}, compressed or not; a folder of them; a saved dataset or table; or lengths as .json, .npy or .txt"
    )
    parser.add_argument("file", type=Path, nargs="+", help=kinds)
    parser.add_argument("--tokenizer", metavar="NAME", help="a Hugging Face tokenizer; without one, words are counted")
    stored = "a column of token ids or of lengths; with --apart, once for each part; default: input_ids or length"
    parser.add_argument("--column", action="append", help=stored)
    answers = "columns with one answer to --text, or a list of them; default: chosen and rejected, or completions"
    parser.add_argument("--answers", nargs="+", metavar="COLUMN", help=answers)
    parser.add_argument("--apart", action="store_true", help="pad each of several columns by itself, as in translation")
    parser.add_argument("--batch-size", type=int, default=32, help="default: 32")
    parser.add_argument("--gradient-accumulation-steps", type=int, default=1, metavar="N", help="default: 1")
    parser.add_argument("--max-length", type=int, help="cut longer rows to this, and count them")
    parser.add_argument("--max-tokens", type=int, help="the token budget to try")
    parser.add_argument("--plot", nargs="?", const="padding.png", metavar="FILE", help="draw it; default: padding.png")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_file_options(parser)


def run(options: argparse.Namespace) -> None:
    if options.answers and (options.column or options.apart or len(options.text or ()) > 1):
        raise ValueError("--answers follow one column of --text, or none. They do not go with --column or --apart.")
    if options.column and (options.text or options.tokenizer):
        raise ValueError("--column takes what is already measured, so it does not go with --text or --tokenizer.")
    if options.text and len(options.text) > 2 and not options.apart:
        raise ValueError(f"--text takes one or two columns, not {len(options.text)}, unless you pass --apart.")
    given = options.column or options.text or chain(*_USUAL_STORED, *_USUAL_TEXTS, *_USUAL_ANSWERS)
    blocks = read_blocks(options.file, options, Sought([*given, *(options.answers or ())]))
    first = next(blocks)
    measures = _measures(first, options)
    unit = "words" if isinstance(measures[0], Texts) and not options.tokenizer else "tokens"
    sizes = options.batch_size, options.gradient_accumulation_steps, options.max_length, options.max_tokens
    report = report_on(_measured(chain([first], blocks), measures), *sizes)
    if options.json:
        print(json.dumps({**report.to_dict(), "unit": unit}, indent=2))
    else:
        if unit == "words":
            print("These lengths count words. For tokens, pass --tokenizer NAME.")
        print(report)
    if options.plot:
        report.plot(options.plot)
        tell(f"the plot is in {options.plot}.")


def _measures(first: Block, options: argparse.Namespace) -> Sequence["_Stored | Texts"]:
    """Gives a measure for each part that is padded by itself."""

    def usual(choices: Sequence[list[str]]) -> list[str]:
        return next((names for names in choices if all(map(first.has, names))), [])

    names, answers = options.text, options.answers
    if not (names or answers or options.tokenizer) and (stored := options.column or usual(_USUAL_STORED)):
        stored = stored if options.apart else stored[-1:]
        return [_Stored(name, chosen=bool(options.column), alone=len(stored) == 1) for name in stored]
    if not names and not answers and not (names := usual(_USUAL_TEXTS)):
        answers = usual(_USUAL_ANSWERS)
    if not names and not answers:
        raise ValueError(
            f"Say what to measure in {first.path}, with --text or --column. "
            f"Its first row names {[name[:40] for name in first.names[:20]]}. {NO_HEADER}"
        )
    tokenizer = named_tokenizer(options.tokenizer) if options.tokenizer else None
    names = names or usual([["prompt"]])
    parts = [[name] for name in names] if options.apart else [names]
    return [Texts(first, part, answers or (), tokenizer) for part in parts]


def _measured(blocks: Iterator[Block], measures: Sequence["_Stored | Texts"]) -> Iterator[Measured]:
    with tqdm(desc="Reading", unit=" rows", unit_scale=True, delay=1, leave=False) as progress:
        for block in blocks:
            apart = [measure.measured(block) for measure in measures]
            yield apart[0] if len(apart) == 1 else Measured([part for measured in apart for part in measured.parts])
            progress.update(len(block.places))


class _Stored:
    """A column of token ids or of lengths. One that is measured `alone` brings a decoder's labels with it."""

    def __init__(self, name: str, chosen: bool, alone: bool) -> None:
        self._name, self._chosen, self._alone = name, chosen, alone
        # The first block decides for all.
        self._measured: list[str] = []

    def measured(self, block: Block) -> Measured:
        name, values = self._name, block.column(self._name, "--column")
        if rank_of(values[:1]) == 0 or not mask_of(plain(name)):
            lengths = _counts(block, name)
            return Measured([Part(lengths, lengths)], counts=self._histogram(block))
        try:
            return self._of_ids(block)
        except ValueError as error:
            _counts(block, name)  # It names the place in the file.
            raise ValueError(f"{block.path}, counting from {block.unit} {block.places[0]}: {error}") from None

    def _of_ids(self, block: Block) -> Measured:
        """As rows, whose masks, choices and seq2seq labels then count."""
        names = {"input_ids": self._name, "attention_mask": mask_of(plain(self._name)) or ""}
        names |= {"labels": "labels"} if self._alone else {}
        columns = {key: block.column(column, "--column") for key, column in names.items() if block.has(column)}
        if not isinstance(columns["input_ids"], Column):
            if rank_of(columns["input_ids"][:1]) == 1:
                _counts(block, self._name)
            columns = {
                key: block.filled(names[key], "--column") for key, cells in columns.items() if rank_of(cells[:1]) > 0
            }
        source = source_of(Table(columns))
        self._measured = self._measured or token_columns(source) or ["input_ids"]
        return measured_ids(source, self._measured)

    def _histogram(self, block: Block) -> Int64s | None:
        """Gives the rows of each length, if the file is a histogram."""
        if not (self._alone and block.has("count") and block.matches(self._name) == block.matches("length")):
            return None
        if sum(bool(name.strip()) for name in block.names) == 2:
            return _counts(block, "count", _MOST_COUNTED)
        if not self._chosen:
            raise ValueError(
                f"{block.path} has length, count and other columns. "
                "Keep only those two if it is a histogram, or pass --column length if each line is one row."
            )
        return None


def _counts(block: Block, name: str, most: int = MAX_LENGTH) -> Int64s:
    numbers = _plain_numbers(block.column(name, "--column"))
    if numbers is not None and 0 <= numbers.min() <= numbers.max() <= most:
        return numbers
    counts = []
    for row, value in enumerate(block.filled(name, "--column")):
        is_ids = isinstance(value, list) and plain(name) != "length" and set(map(type, value)) <= {int}
        written = str(len(value) if is_ids else value)
        number = float(written) if _NUMBER.fullmatch(written) and not _GROUPED.fullmatch(written) else math.nan
        if not number.is_integer() or number > most:
            raise ValueError(
                f"{block.place(name, row)} holds {written[:40]!r}, not a length or token ids. "
                f"Write whole numbers from 0 to {most} without separators, or measure text with --text."
            )
        counts.append(int(number))
    return np.array(counts, np.int64)


def _plain_numbers(values: Sequence[Any]) -> Int64s | None:
    """Reads them all at once, where they are whole numbers, bare digits, or stored lists."""
    with suppress(ValueError, OverflowError):
        if isinstance(values, Column):
            numbers = lengths_of(Table({"length": values}), "length")
            is_counted = type(values[0]) in (int, float) or rank_of(values[:1]) > 0
            return numbers.astype(np.int64) if is_counted and not (numbers % 1).any() else None
        kinds = {*map(type, values)}
        if kinds == {int} or (kinds == {str} and all(map(str.isdecimal, values))):
            return np.fromiter(map(int, values), np.int64, len(values))
    return None
