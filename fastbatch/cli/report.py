"""fastbatch report: what each strategy would waste on a file."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS
from fastbatch._core.lists import rank_of
from fastbatch.cli.files import FORMATS, DataFile, add_file_options, read_file
from fastbatch.cli.savings import report
from fastbatch.table.columns import Column
from fastbatch.table.lengths import lengths_of
from fastbatch.table.parts import mask_of

_WHOLE_NUMBER = re.compile(r"\s*\+?(\d+)(\.0+)?\s*")
# 1.000 is one in some countries and a thousand in others.
_GROUPED = re.compile(r"\s*\d{1,3}\.000\s*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help=f"{FORMATS}; a saved table; or lengths as .json, .npy or one a line")
    parser.add_argument("--tokenizer", metavar="NAME", help="a Hugging Face tokenizer; without one, words are counted")
    parser.add_argument("--column", help="a column of token ids or of lengths; default: input_ids or length")
    parser.add_argument("--batch-size", type=int, default=32, help="default: 32")
    parser.add_argument("--max-length", type=int, help="cut longer rows to this, and count them")
    parser.add_argument("--max-tokens", type=int, help="the token budget to try")
    parser.add_argument("--plot", nargs="?", const="padding.png", metavar="FILE", help="draw it; default: padding.png")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_file_options(parser)


def run(options: argparse.Namespace) -> None:
    lengths, unit = _measure(read_file(options), options)
    found = report(lengths, options.batch_size, max_length=options.max_length, max_tokens=options.max_tokens)
    if options.json:
        print(json.dumps({**found.to_dict(), "unit": unit}, indent=2))
    else:
        print(found)
        if unit == "words":
            print("\nThese lengths count words. For tokens, pass --tokenizer NAME.")
    if options.plot:
        found.plot(options.plot)
        print(f"The plot is in {options.plot}.", file=sys.stderr)


def _measure(file: DataFile, options: argparse.Namespace) -> tuple[Any, str]:
    if options.column and (options.text or options.tokenizer):
        raise ValueError("--column takes what is already measured, so it does not go with --text or --tokenizer.")
    names = options.text
    if not names:
        measured = options.column or next(filter(file.has, ("input_ids", "length")), None)
        if measured and not options.tokenizer:
            return _stored_lengths(file, measured, chosen=bool(options.column)), "tokens"
        names = ["text"] if file.has("text") else None
    if not names:
        raise ValueError(
            f"Say what to measure in {file.path}, with --text or --column. "
            f"Its first row names {[name[:40] for name in file.names[:20]]}."
        )
    texts = [file.texts(name) for name in names]
    if not options.tokenizer:
        return [sum(len(text.split()) for text in row) for row in zip(*texts, strict=True)], "words"
    from fastbatch.cli.tokenizing import token_counts

    return token_counts(options.tokenizer, texts), "tokens"


def _stored_lengths(file: DataFile, name: str, chosen: bool) -> Any:
    values = file.column(name, "--column")
    is_lists = len(values) and rank_of(values[:1]) > 0
    if is_lists and (mask := mask_of(name.casefold())):
        # As rows, whose masks, choices and seq2seq labels then count.
        others = {"attention_mask": mask, "labels": "labels"}
        beside = {key: file.column(own, "--column") for key, own in others.items() if file.has(own)}
        if not isinstance(values, Column):
            values = file.filled(name, "--column")
            if rank_of(values[:1]) == 1:
                _counts(file, name)
            beside = {key: file.filled(others[key], "--column") for key, own in beside.items() if rank_of(own[:1]) > 0}
        return {"input_ids": values, **beside}
    if is_lists and isinstance(values, Column):
        return lengths_of(values, name)
    lengths = _counts(file, name)
    if file.has("count") and name.casefold() == "length":
        if sum(bool(own.strip()) for own in file.names) > 2:
            if chosen:
                return lengths
            raise ValueError(
                f"{file.path} has length, count and other columns. "
                "Keep only those two if it is a histogram, or pass --column length if each line is one row."
            )
        counts = _counts(file, "count")
        if sum(counts) > MAX_ROWS:
            raise ValueError(f"{file.path} counts {sum(counts):,} rows; a plan holds at most {MAX_ROWS:,}.")
        return np.repeat(lengths, counts)
    return lengths


def _counts(file: DataFile, name: str) -> list[int]:
    counts = []
    for row, value in enumerate(file.filled(name, "--column")):
        is_ids = isinstance(value, list) and name.casefold() != "length" and set(map(type, value)) <= {int}
        written = str(len(value) if is_ids else value)
        match = _WHOLE_NUMBER.fullmatch(written)
        if not match or _GROUPED.fullmatch(written) or int(match[1]) > MAX_LENGTH:
            raise ValueError(
                f"{file.place(name, row)} holds {written[:40]!r}, not a length or token ids. "
                f"Write whole numbers from 0 to {MAX_LENGTH} without separators, or measure text with --text."
            )
        counts.append(int(match[1]))
    return counts
