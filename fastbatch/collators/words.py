"""Which tokens of a vocabulary join up into words."""

import re
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbatch._core.arguments import Int64s
from fastbatch._core.cells import Cells, cells_of
from fastbatch._core.fill import CONTINUES_WORD, OPEN_ENDED
from fastbatch.collators.arrays import rows_of
from fastbatch.collators.settings import Tokenizer
from fastbatch.table.columns import has_items
from fastbatch.table.row_source import Columns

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


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)


def _is_letter_byte(character: str) -> bool:
    if character.isascii():
        return character.isalnum()
    return ord(character) not in _BYTE_CONTROLS and ord(character) not in _UNSPACED_BYTES


def word_traits(tokenizer: Tokenizer, size: int) -> NDArray[np.uint8] | None:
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


def word_marks(columns: Columns, inputs: Cells, rows: Int64s | None) -> NDArray[np.uint8]:
    """The same for each token, by the rows' word numbers or else their offsets."""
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


def without_gaps(rows: list[Any], gap: object) -> list[Any]:
    """A dataset with a format turns a tokenizer's None into NaN, and its numbers into floats."""

    def filled(value: object) -> object:
        return gap if value is None or value != value else int(value) if isinstance(value, float) else value

    lists = (row.tolist() if hasattr(row, "tolist") else row for row in rows)
    return [[*map(filled, row)] if isinstance(row, (list, tuple)) else row for row in lists]
