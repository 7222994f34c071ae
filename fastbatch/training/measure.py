"""Finding the parts of a dataset's rows: in its columns, or else through the collator or the tokenizer."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from fastbatch._core.arguments import Array
from fastbatch.collators.following import length_along
from fastbatch.collators.kinds import parts_of
from fastbatch.common.randomness import fixed_random_state
from fastbatch.planning.cost import Padded, padding_of
from fastbatch.table.columns import has_items
from fastbatch.table.lengths import Measure, Unseen, is_text, sizes_in
from fastbatch.table.media import MEDIA
from fastbatch.table.parts import (
    Measured,
    Part,
    mask_of,
    padded_sizes,
    parts_in,
    parts_in_rows,
    real_sizes,
    sampled_rows,
    token_columns,
)
from fastbatch.table.row_source import NoLengths, Row, RowSource
from fastbatch.table.sources import numbered_rows
from fastbatch.training.collation import Collation
from fastbatch.training.tokens import token_tensors

Tokenize = Callable[[str], Mapping[str, Sequence[int]]]
Numbered = tuple[int, Row]
# What a row is called where nothing but the user's word is known of it.
USUAL_COLUMN = "input_ids"
# Without a budget, more rows than this are not put through a collator if they have ids to be grouped by.
_WORTH_COLLATING = 200_000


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
    """`collates` allows running the collator, or the tokenizer: on a few rows, and on all if that shows the need."""

    column: Measure
    collation: Collation
    tokenizer: Tokenize | None = None
    collates: bool = True

    def sizes(self, source: RowSource) -> Sizes:
        if isinstance(self.column, str) and self.column == USUAL_COLUMN:
            if names := token_columns(source, self.collation.wanted, self.collation.is_seq2seq):
                return self._of_tokens(source, names)
            if parts := self._of_raw_rows(numbered_rows(source), sampled_rows(source)[0][1], []):
                return Sizes(None, parts)
            if self.collates and (sizes := _sizes_of_sound(source)) is not None:
                return Sizes(sizes, None)
            if self.collates and self.collation.wanted is not None:
                try:
                    source.sizes(USUAL_COLUMN)
                except NoLengths as error:
                    raise NoLengths(f"{error} If the collator tokenizes, pass remove_unused_columns=False.") from None
        elif isinstance(self.column, str) and is_text(source, self.column):
            first = sampled_rows(source)[0][1]
            if parts := self.stored(source) or self._of_raw_rows(numbered_rows(source), first, [self.column]):
                return Sizes(None, parts)
        return Sizes(sizes_in(source, self.column), self.stored(source))

    def stored(self, source: RowSource) -> list[Part] | None:
        """The parts, if a batch is all tokens and they can be had without reading whole rows."""
        if source.names is None or any(name in source.names for name in MEDIA):
            return None
        names = token_columns(source, self.collation.wanted, self.collation.is_seq2seq)
        emitted = self._emitted(source, names) if names else None
        return parts_in(source, emitted) if emitted else None

    def stream_column(self) -> Measure | Unseen:
        """A stream cannot be looked into beforehand."""
        if not isinstance(self.column, str):
            return self.column
        also = ("labels", "label") if self.column == USUAL_COLUMN and self.collation.is_seq2seq else ()
        return Unseen(self.column, also, self._sizes_of_raw_rows)

    def _sizes_of_raw_rows(self, rows: Collection[Numbered]) -> Array | None:
        texts = [] if self.column == USUAL_COLUMN else [str(self.column)]
        parts = self._of_raw_rows(rows, next(iter(rows))[1], texts)
        return padded_sizes(parts) if parts else None

    def _of_tokens(self, source: RowSource, names: list[str]) -> Sizes:
        if emitted := self._emitted(source, names):
            return Sizes(None, parts_in(source, emitted))
        probe = _probe(source, names[0])
        if self.collation.budget is not None or len(source) <= _WORTH_COLLATING:
            with fixed_random_state():
                parts = self._of_raw_rows(probe, probe[0][1], [])
                is_true = parts and self._match_collator(parts, probe, self.collation.is_seq2seq)
            if is_true:
                return Sizes(None, self._of_raw_rows(numbered_rows(source), probe[0][1], []))
        return Sizes(padded_sizes(parts_in(source, names)), None)

    def _emitted(self, source: RowSource, names: list[str]) -> list[str] | None:
        """These columns, or the first, if another library's collator pads just them, and as it says. Else None."""
        if not self.collates or not len(source) or parts_of(self.collation.collate).padder is not None:
            return names
        with fixed_random_state():
            probe = _probe(source, names[0])
            for columns in (names, names[:1])[: len(names)]:
                if self._match_collator(
                    parts_in_rows(probe, columns), probe, self.collation.is_seq2seq or "labels" in columns
                ):
                    return columns
        return None

    def _match_collator(self, parts: list[Part], probe: list[Numbered], with_labels: bool) -> bool:
        """Whether the parts of a few rows give the size of their batches, as far as that can be seen."""
        widths = padding_of(self.collation.collate).widths
        for count in sorted({1, len(probe)}):
            try:
                tensors = token_tensors(self.collation([_copied(row) for _, row in probe[:count]]), with_labels)
            except Exception:  # The first real batch says more.
                return True
            expected = sum(part.padded(np.arange(count), np.array([0, count]), widths) for part in parts)
            if tensors and sum(math.prod(tensor.shape) for tensor in tensors.values()) != expected:
                return False
        return True

    def _of_raw_rows(self, rows: Iterable[Numbered], first: Row, texts: list[str]) -> list[Part]:
        if not self.collates:
            return []
        with fixed_random_state():
            try:
                batch = self.collation([_copied(first)])
            except Exception:  # The error about the missing ids says more, and so would the first batch's.
                return []
            if names := list(token_tensors(batch, self.collation.is_seq2seq)):
                padding = padding_of(self.collation.collate).unfixed
                return _parts_by(rows, lambda row: _lines_in(self.collation([_copied(row)]), names, padding))
            # The collator hands the text on, so the model or the loss tokenizes it.
            if isinstance(batch, Mapping) and isinstance(first, Mapping):
                texts = texts or [name for name in batch if isinstance(first.get(name), str)]
            if (tokenizer := self.tokenizer) is None or not texts:
                return []
            return _parts_by(rows, lambda row: [_one_line(len(tokenizer(row[name])["input_ids"])) for name in texts])


def _sizes_of_sound(source: RowSource) -> Array | None:
    """Its samples or frames. Where those are all alike, as Whisper's are, the labels are what is left to pad."""
    rows = [row for _, row in sampled_rows(source) if isinstance(row, Mapping)]
    name = next((key for key in ("input_values", "input_features") if rows and key in rows[0]), None)
    if name is None:
        return None
    shapes = [np.shape(row.get(name, ())) for row in rows]
    if len(set(shapes)) == 1 and all(has_items(row.get("labels")) for row in rows):
        return sizes_in(source, lambda row: np.shape(row["labels"])[-1])
    axis = next((axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1), 0)
    return sizes_in(source, (lambda row: length_along(row[name], axis)) if axis else name)


def _copied(row: Row) -> Row:
    """Some collators take columns out of the rows that they are given."""
    return dict(row) if isinstance(row, Mapping) else row


def _probe(source: RowSource, name: str) -> list[Numbered]:
    """The shortest and the longest of a sample."""
    sample = sampled_rows(source)
    lengths = parts_in_rows(sample, [name])[0].lengths
    return [sample[i] for i in dict.fromkeys([int(lengths.argmin()), int(lengths.argmax())])]


def _parts_by(rows: Iterable[Numbered], measure: Callable[[Row], list[Measured]]) -> list[Part]:
    measured = []
    for number, row in rows:
        try:
            measured.append(measure(row))
        except Exception as error:
            raise ValueError(
                f"row {number} could not be measured through the collator or the tokenizer: {error!r}. "
                "Mend that row, or pass column= with a column of lengths or a function of a row."
            ) from error
    return [Part.of(part) for part in zip(*measured, strict=True)]


def _one_line(length: int) -> Measured:
    return length, [length]


def _lines_in(batch: Mapping[str, torch.Tensor], names: list[str], padding: Padded) -> list[Measured]:
    """Of a batch of one row, which may take several lines: its choices, or a prompt with each of two answers."""
    measured: list[Measured] = []
    for name in names:
        values, mask = np.asarray(batch[name]), np.asarray(batch.get(mask_of(name) or "", ()))
        real = (mask != 0 if mask.shape == values.shape else values >= 0).sum(axis=-1).ravel().tolist()
        is_rounded = padding.width(max(real)) == values.shape[-1]
        measured.append((max(real) if is_rounded else values.shape[-1], real))
    return measured
