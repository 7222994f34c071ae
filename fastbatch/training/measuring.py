"""Finding the parts of a dataset's rows: in its columns, or else through the collator or the tokenizer."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from fastbatch._core.arguments import Array
from fastbatch.table.lengths import IfPresent, Measure, is_text, sizes_in
from fastbatch.table.parts import (
    Measured,
    Part,
    mask_of,
    padded_sizes,
    parts_in,
    real_sizes,
    sampled_rows,
    token_columns,
)
from fastbatch.table.row_source import NoLengths, Row, RowSource
from fastbatch.table.sources import numbered_rows
from fastbatch.training.loading import MEDIA, Collating, token_tensors

Tokenize = Callable[[str], Mapping[str, Sequence[int]]]
# What a row is called where nothing but the user's word is known of it.
USUAL_COLUMN = "input_ids"


class Sizes(NamedTuple):
    """`given` has the lengths that the user chose, if any, and `parts` what batches really hold, if that is known."""

    given: Array | None
    parts: list[Part] | None

    def for_planning(self, drops_padding: bool = False) -> Array:
        if self.given is not None:
            return self.given
        assert self.parts is not None
        return real_sizes(self.parts) if drops_padding else padded_sizes(self.parts)


@dataclass(frozen=True)
class Measurer:
    """`reads_raw_rows` allows running the collator, or the tokenizer, on every row that has no ids."""

    column: Measure
    collating: Collating
    tokenizer: Tokenize | None = None
    reads_raw_rows: bool = True

    def sizes(self, source: RowSource) -> Sizes:
        if isinstance(self.column, str) and self.column == USUAL_COLUMN:
            if names := token_columns(source, self.collating.wanted, self.collating.is_seq2seq):
                return Sizes(None, parts_in(source, names))
            if parts := self._of_raw_rows(source, []):
                return Sizes(None, parts)
        elif isinstance(self.column, str) and is_text(source, self.column):
            if parts := self.stored(source) or self._of_raw_rows(source, [self.column]):
                return Sizes(None, parts)
            if not self.reads_raw_rows:
                raise NoLengths(f"column {self.column!r} holds text, which this trainer batches in its own way.")
        return Sizes(sizes_in(source, self.column), self.stored(source))

    def stored(self, source: RowSource) -> list[Part] | None:
        """The parts, if a batch is all tokens and they can be had without reading whole rows."""
        if source.names is None or any(name in source.names for name in MEDIA):
            return None
        names = token_columns(source, self.collating.wanted, self.collating.is_seq2seq)
        return parts_in(source, names) if names else None

    def stream_column(self) -> Measure:
        """A stream cannot be looked into beforehand."""
        is_usual = isinstance(self.column, str) and self.column == USUAL_COLUMN
        return IfPresent([USUAL_COLUMN, "labels"]) if is_usual and self.collating.is_seq2seq else self.column

    def _of_raw_rows(self, source: RowSource, texts: list[str]) -> list[Part]:
        if not self.reads_raw_rows:
            return []
        with _own_random_state():
            first = sampled_rows(source)[0][1]
            try:
                batch = self.collating([first])
            except Exception:  # The error about the missing ids says more, and so would the first batch's.
                return []
            if names := list(token_tensors(batch, self.collating.is_seq2seq)):
                return _parts_by(source, lambda row: _lines_in(self.collating([row]), names))
            # The collator hands the text on, so the model or the loss tokenizes it.
            if isinstance(batch, Mapping) and isinstance(first, Mapping):
                texts = texts or [name for name in batch if isinstance(first.get(name), str)]
            if (tokenizer := self.tokenizer) is None or not texts:
                return []
            return _parts_by(source, lambda row: [_one_line(len(tokenizer(row[name])["input_ids"])) for name in texts])


def _parts_by(source: RowSource, measure: Callable[[Row], list[Measured]]) -> list[Part]:
    found = []
    for number, row in numbered_rows(source):
        try:
            found.append(measure(row))
        except Exception as error:
            raise ValueError(
                f"row {number} could not be measured through the trainer's collator or tokenizer: {error!r}. "
                "Mend that row, or pass column= with a column of lengths or a function of a row."
            ) from error
    return [Part.of(part) for part in zip(*found, strict=True)]


def _one_line(length: int) -> Measured:
    return length, [length]


def _lines_in(batch: Mapping[str, torch.Tensor], names: list[str]) -> list[Measured]:
    """Of a batch of one row, which may take several lines: its choices, or a prompt with each of two answers."""
    found = []
    for name in names:
        values, mask = np.asarray(batch[name]), np.asarray(batch.get(mask_of(name) or "", ()))
        real = mask != 0 if mask.shape == values.shape else values >= 0
        found.append((values.shape[-1], real.sum(axis=-1).ravel().tolist()))
    return found


@contextmanager
def _own_random_state() -> Iterator[None]:
    """A collator that draws at random must give every rank the same lengths, and must not move training's draws."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
