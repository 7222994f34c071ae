"""What `fastbatch report` measures in a file's rows."""

import argparse
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from fastbatch._core.arguments import Int64s
from fastbatch._core.buffers import MAX_LENGTH
from fastbatch._core.lists import rank_of
from fastbatch.cli.counting import Texts
from fastbatch.cli.reading.blocks import NO_HEADER, Block, Sought, plain
from fastbatch.cli.reading.files import read_blocks
from fastbatch.reporting.savings import Measured, measured_ids
from fastbatch.table.columns import Column
from fastbatch.table.lengths import lengths_of
from fastbatch.table.parts import Part, mask_of, token_columns
from fastbatch.table.sources import source_of
from fastbatch.table.table import Table

_NUMBER = re.compile(r"\s*\+?\d{1,30}(\.\d+)?([eE][-+]?\d\d?)?\s*")
# 1.000 is one in some countries and a thousand in others.
_GROUPED = re.compile(r"\s*\d{1,3}\.000\s*")
# The columns that are measured unless the user names others.
_USUAL_STORED, _USUAL_TEXTS = (
    ["input_ids", "length"],
    [["text"], ["messages"], ["conversations"], ["prompt", "completion"]],
)
# And then those of pairs and groups, which follow "prompt" if there is such a column.
_USUAL_ANSWERS = ["chosen", "rejected"], ["completions"]
_MOST_COUNTED = 1 << 40
# So many rising lengths show a histogram, whatever other columns it has.
_TELLING_LINES = 16


def measure(options: argparse.Namespace) -> tuple[Iterator[Measured], str]:
    """Each block of rows, and the unit of their lengths."""
    if options.answers and (options.column or options.apart or len(options.text or ()) > 1):
        raise ValueError("--answers follow one column of --text, or none. They do not go with --column or --apart.")
    if options.column and (options.text or options.tokenizer):
        raise ValueError("--column takes what is already measured, so it does not go with --text or --tokenizer.")
    if options.text and len(options.text) > 2 and not options.apart:
        raise ValueError(f"--text takes one or two columns, not {len(options.text)}, unless you pass --apart.")
    given = options.column or options.text or [*_USUAL_STORED, *chain(*_USUAL_TEXTS, *_USUAL_ANSWERS)]
    blocks = read_blocks(options.file, options, Sought([*given, *(options.answers or ())]))
    first = next(blocks)
    blocks = _with_progress(chain([first], blocks))
    stored = options.column[0 if options.apart else -1 :] if options.column else [*filter(first.has, _USUAL_STORED)][:1]
    if stored and not options.text and not options.tokenizer and not options.answers:
        measures = [_Stored(name, chosen=bool(options.column), alone=len(stored) == 1) for name in stored]
        return (_joined([measure.measured(block) for measure in measures]) for block in blocks), "tokens"
    names, answers = options.text, options.answers
    if not names and not answers and not (names := _first_in(first, _USUAL_TEXTS)):
        answers = _first_in(first, _USUAL_ANSWERS)
    if not names and not answers:
        raise ValueError(
            f"Say what to measure in {first.path}, with --text or --column. "
            f"Its first row names {[name[:40] for name in first.names[:20]]}. {NO_HEADER}"
        )
    tokenizer = None
    if options.tokenizer:
        from fastbatch.cli.tokenizing import named_tokenizer

        tokenizer = named_tokenizer(options.tokenizer)
    names = names or [*filter(first.has, ["prompt"])]
    groups = [[name] for name in names] if options.apart else [names]
    texts = [Texts(first, group, answers or (), tokenizer) for group in groups]
    measured = (_joined([measure.measured(block) for measure in texts]) for block in blocks)
    return measured, "words" if tokenizer is None else "tokens"


def _first_in(block: Block, choices: Iterable[list[str]]) -> list[str] | None:
    return next((names for names in choices if all(map(block.has, names))), None)


def _joined(apart: list[Measured]) -> Measured:
    return apart[0] if len(apart) == 1 else Measured([part for measured in apart for part in measured.parts])


def _with_progress(blocks: Iterator[Block]) -> Iterator[Block]:
    with tqdm(desc="Reading", unit=" rows", unit_scale=True, delay=1, leave=False) as progress:
        for block in blocks:
            yield block
            progress.update(len(block.places))


def _whole(lengths: object, counts: Int64s | None = None) -> Measured:
    array = np.asarray(lengths, np.int64)
    return Measured([Part(array, array)], counts=counts)


class _Stored:
    """A column of token ids or of lengths. One that is measured `alone` brings a decoder's labels with it."""

    def __init__(self, name: str, chosen: bool, alone: bool) -> None:
        self._name, self._chosen, self._alone = name, chosen, alone
        # The first block decides for all.
        self._measured: list[str] = []
        self._is_histogram = False

    def measured(self, block: Block) -> Measured:
        name, values = self._name, block.column(self._name, "--column")
        is_lists = rank_of(values[:1]) > 0
        if not is_lists or not (isinstance(values, Column) or mask_of(plain(name))):
            lengths = _counts(block, name)
            return _whole(lengths, self._rows_of_each(block, lengths))
        try:
            return self._of_ids(block) if mask_of(plain(name)) else _whole(lengths_of(values, name))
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

    def _rows_of_each(self, block: Block, lengths: Int64s) -> Int64s | None:
        """If the file is a histogram."""
        if not (self._alone and block.has("count") and block.name_of(self._name) == "length"):
            return None
        if not self._is_histogram and sum(bool(name.strip()) for name in block.names) > 2:
            if self._chosen:
                return None
            if len(lengths) < _TELLING_LINES or (np.diff(lengths) <= 0).any():
                raise ValueError(
                    f"{block.path} has length, count and other columns. "
                    "Keep only those two if it is a histogram, or pass --column length if each line is one row."
                )
        self._is_histogram = True
        return _counts(block, "count", _MOST_COUNTED)


def _counts(block: Block, name: str, most: int = MAX_LENGTH) -> Int64s:
    if (
        numbers := _plain_numbers(block.column(name, "--column"))
    ) is not None and 0 <= numbers.min() <= numbers.max() <= most:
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
    """All at once, where they are whole numbers or bare digits."""
    with suppress(ValueError, OverflowError):
        if isinstance(values, Column):
            numbers = lengths_of(Table({"length": values}), "length") if type(values[0]) in (int, float) else None
            return numbers.astype(np.int64) if numbers is not None and not (numbers % 1).any() else None
        kinds = {*map(type, values)}
        if kinds == {int} or (kinds == {str} and all(map(str.isdecimal, values))):
            return np.fromiter(map(int, values), np.int64, len(values))
    return None
