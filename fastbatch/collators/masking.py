"""Hiding tokens or whole words at random, for a masked language model."""

import copy
import os
import re
import unicodedata
import zlib
from typing import Any

import numpy as np
import torch.distributed as distributed
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from fastbatch._core.arguments import Array, Int64s, seed_number, whole_number
from fastbatch._core.cells import Cells, cells_of
from fastbatch._core.fill import CONTINUES_WORD, OPEN_ENDED, SPECIAL, mask_tokens
from fastbatch._core.lists import rank_of, read_numbers
from fastbatch._core.plans import stream_key
from fastbatch.collators.arrays import rows_of, without_gaps
from fastbatch.collators.batch import Draft
from fastbatch.collators.labelling import (
    LOSS_MASKS,
    labels_in,
    placeholders,
    refuse_unknown_placeholders,
    required_inputs,
    token_mask,
)
from fastbatch.collators.lineage import Lineage
from fastbatch.collators.settings import Settings, Tokenizer
from fastbatch.common.log import warn
from fastbatch.common.passes import SharedEpoch
from fastbatch.common.peers import is_in_group
from fastbatch.table.columns import has_items
from fastbatch.table.media import MEDIA
from fastbatch.table.row_source import Columns

# What it reads and no model takes.
CONSUMED = "special_tokens_mask", "offset_mapping"
_INSIDE_MARK = "##"  # WordPiece
_BYTE_SPACE = "Ġ"  # byte-level BPE
_PIECE_SPACE = "▁"  # SentencePiece
_MARKS = _INSIDE_MARK, _BYTE_SPACE, _PIECE_SPACE
# Byte-level BPE writes the bytes 0 to 32 as these characters. Other non-ASCII ones are parts of letters.
_BYTE_CONTROLS = range(0x100, 0x121)
# Scripts without spaces between words, whose pieces each count as one: Thai and Lao, Myanmar, Khmer, CJK.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
# How byte-level BPE writes the first byte of a CJK character.
_UNSPACED_BYTES = range(0xE3, 0xEA)


class Masker:
    """See `MaskedLMCollator`. `probabilities` are those of choosing, of replacing and of randomizing."""

    _warned = False
    _place: tuple[int, ...] | None = None

    def __init__(
        self,
        settings: Settings,
        probabilities: tuple[float, float, float],
        whole_word_mask: bool,
        seed: int,
        mask_token_id: int | None,
        vocab_size: int | None,
    ) -> None:
        tokenizer, self._probabilities = settings.tokenizer, probabilities
        if not all(0 <= p <= 1 for p in probabilities) or sum(probabilities[1:]) > 1 + 1e-9:
            raise ValueError(
                "mlm_probability, mask_replace_prob and random_replace_prob must lie between 0 and 1, and the "
                f"last two must add up to 1 at most, unlike {probabilities}."
            )
        if mask_token_id is None:
            mask_token_id = getattr(tokenizer, "mask_token_id", None)
        if mask_token_id is None or (tokenizer is None and vocab_size is None):
            raise ValueError(
                "Masking needs a tokenizer with a mask token, or else mask_token_id= and vocab_size=. "
                "For a causal model use CausalLMCollator."
            )
        size = whole_number("vocab_size", len(tokenizer or ()) if vocab_size is None else vocab_size, most=2**26)
        self._mask_id = whole_number("mask_token_id", mask_token_id, 0, size - 1)
        traits = _word_traits(tokenizer, size) if tokenizer and whole_word_mask else None
        self._whole_words, self._knows_words = whole_word_mask, traits is not None
        self._traits = np.zeros(size, np.uint8) if traits is None else traits
        self._traits[[i for i in getattr(tokenizer, "all_special_ids", ()) if i < size]] = SPECIAL
        self._settings, self._seed, self._lineage = settings, seed_number(seed), Lineage()
        self._passes = SharedEpoch()
        self._rank = 0
        # The process that `_stream` was chosen for, and its batches so far.
        self._process, self._stream, self._calls = 0, 0, 0

    def __getstate__(self) -> dict[str, object]:
        # A spawned worker is not in the process group, and could not ask for the rank.
        return {**self.__dict__, "_rank": self._current_rank()}

    def __copy__(self) -> "Masker":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _lineage=copy.copy(self._lineage))
        return twin

    def _current_rank(self) -> int:
        return distributed.get_rank() if is_in_group() else self._rank

    def seek(self, stream: int) -> None:
        """Ties the next masks to a place in training, so that they do not depend on workers or restarts."""
        self._process, self._stream, self._calls = os.getpid(), stream, 0

    def _next_key(self, inputs: Cells, place: tuple[int, ...] | None) -> int:
        # The very same batch gets other masks a second time, as two views of it need.
        if place is not None and (place is not self._place or self._process != os.getpid()):
            self.seek(stream_key(*place))
        elif self._process != os.getpid():
            worker = get_worker_info()
            here = self._lineage.processes if worker is None else (self._passes.begin_pass(), worker.id)
            self._passes.count_pass()
            self.seek(stream_key(self._current_rank(), *here))
        self._place, self._calls = place, self._calls + 1
        # One pickle may be opened many times, and then only the tokens tell its batches apart.
        copies = self._lineage.copies and (*self._lineage.copies, zlib.crc32(inputs.flat().data))
        return stream_key(self._seed, self._stream, self._calls, *copies)

    def __call__(self, columns: Columns, draft: Draft) -> None:
        inputs, traits = required_inputs(columns, draft.rows), self._traits
        has_more = len(columns) > 1 or self._settings.conventions.placeholders
        spared = self._spared(columns, inputs, draft) if has_more else []
        ready = self._ready_labels(columns, inputs, draft) if labels_in(columns) else None
        if ready is not None:
            spared.append(ready[0])
        marks: Array | None = (
            np.logical_or.reduce(spared).view(np.uint8) if len(spared) > 1 else next(iter(spared), None)
        )
        if has_more and placeholders(self._settings, columns) is None and not columns.keys().isdisjoint(MEDIA):
            ids = inputs.flat()
            learnt = np.where(np.isin(ids, np.flatnonzero(traits & SPECIAL)), self._settings.label_pad, ids)
            learnt = learnt if marks is None else np.where(marks, self._settings.label_pad, learnt)
            refuse_unknown_placeholders(self._settings, columns, learnt, is_all_learnt=False)
        if self._whole_words and ("word_ids" in columns or not self._knows_words):
            words = _word_marks(columns, inputs, draft.rows)
            traits, marks = np.bitwise_and(traits, np.uint8(SPECIAL)), words if marks is None else words | marks
        for name in CONSUMED:
            columns.pop(name, None)
        masking = traits, self._mask_id, self._settings.label_pad, self._probabilities
        key = self._next_key(inputs, getattr(draft.given, "place", None))
        columns["input_ids"], labels = mask_tokens(inputs, marks, *masking, key)
        if ready is not None:
            kept = np.where(ready[0], ready[1], labels.flat())
            labels = cells_of(kept, inputs.lengths(), "labels", draft.rows)
            labels.shape = inputs.shape
        columns["labels"] = labels

    def _spared(self, columns: Columns, inputs: Cells, draft: Draft) -> list[Array]:
        """Flags over all tokens, of which any one spares a token."""
        matches = [inputs.flat() == token for token in placeholders(self._settings, columns) or ()]
        for name in [*columns]:
            if name in ("special_tokens_mask", "mm_token_type_ids"):
                matches.append(token_mask(columns, name, inputs, draft.rows).flat() != 0)
            elif name == "attention_mask" or name in LOSS_MASKS:
                given = columns[name]
                cells = columns[name] = (
                    given if isinstance(given, Cells) else read_numbers(given, name, draft.rows, len(inputs.shape))
                )
                cells.check_aligned(inputs)
                matches += [] if cells.is_all_ones() else [cells.flat(cells.dtype) == 0]
        return matches

    def _ready_labels(self, columns: Columns, inputs: Cells, draft: Draft) -> tuple[Array, Array] | None:
        """The tokens whose labels stand, and those labels: ignored ones, and all of a row that is masked already."""
        given, pad = columns.pop("labels"), self._settings.label_pad
        if not isinstance(given, Cells) and rank_of(given) == len(inputs.shape):
            given = read_numbers(given, "labels", draft.rows, len(inputs.shape))
        lengths = inputs.lengths()
        if (
            isinstance(given, Cells)
            and not (given.scalar or given.floating)
            and np.array_equal(given.lengths(), lengths)
        ):
            ids, labels = inputs.flat(), given.flat()
            lines, differs = np.arange(len(lengths)).repeat(lengths), (labels != pad) & (labels != ids)
            is_masked = np.isin(lines, lines[differs & (ids == self._mask_id)])
            if not (differs & ~is_masked).any():
                return is_masked | (labels == pad), labels
        if not self._warned:
            self._warned = True
            warn("the rows' labels are not their tokens, and masking replaces them. Rename the column to keep it.")
        return None


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)


def _is_letter_byte(character: str) -> bool:
    if character.isascii():
        return character.isalnum()
    return ord(character) not in _BYTE_CONTROLS and ord(character) not in _UNSPACED_BYTES


def _word_traits(tokenizer: Tokenizer, size: int) -> NDArray[np.uint8] | None:
    """For each id: whether it can continue a word, and whether a word can go on after it. None if ids do not say."""
    vocabulary = {token: i for token, i in tokenizer.get_vocab().items() if token and i < size}
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    traits = np.zeros(size, np.uint8)
    counts = {mark: sum(token.startswith(mark) for token in vocabulary) for mark in _MARKS}
    mark = max(counts, key=counts.__getitem__)
    if type(model).__name__ == "WordLevel":
        return traits
    if last := getattr(model, "end_of_word_suffix", None):
        traits[[*vocabulary.values()]] = [
            CONTINUES_WORD | OPEN_ENDED * (not token.endswith(last)) for token in vocabulary
        ]
        return traits
    if inside := getattr(model, "continuing_subword_prefix", None) or (counts[mark] and mark == _INSIDE_MARK and mark):
        traits[[*vocabulary.values()]] = [
            CONTINUES_WORD * token.startswith(inside) | OPEN_ENDED for token in vocabulary
        ]
        return traits
    if not counts[mark]:
        return None
    is_letter = _is_letter_byte if mark == _BYTE_SPACE else _is_letter
    for token, i in vocabulary.items():
        traits[i] = is_letter(token[0]) * CONTINUES_WORD | (is_letter(token[-1]) or token == mark) * OPEN_ENDED
    return traits


def _word_marks(columns: Columns, inputs: Cells, rows: Int64s | None) -> NDArray[np.uint8]:
    """Gives each token those traits, by the rows' word numbers or else their offsets."""
    name = "word_ids" if "word_ids" in columns else "offset_mapping"
    if name not in columns:
        raise ValueError(
            "This vocabulary does not show where words start, so whole_word_mask needs the rows to say it. "
            "Tokenize with return_offsets_mapping=True, or add a column word_ids."
        )
    given, gap = columns[name], -1 if name == "word_ids" else (-1, -2)
    lines: list[Any] = rows_of(given) if isinstance(given, Cells) else given
    cells_of(None, np.array([len(line) if has_items(line) else 0 for line in lines]), name, rows).check_aligned(inputs)
    ids = np.array([token for line in without_gaps(lines, gap) for token in line], np.int64)
    starts, ends = (ids, ids) if name == "word_ids" else ids.reshape(-1, 2).T
    # The pieces of one character share its offsets.
    goes_on = (starts[1:] == ends[:-1]) | (starts[1:] == starts[:-1])
    marks = np.full(len(starts), OPEN_ENDED, np.uint8)
    marks[1:][goes_on & (starts[1:] >= 0)] |= CONTINUES_WORD
    return marks
