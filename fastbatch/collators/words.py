"""Which tokens of a vocabulary join up into words."""

import re
import unicodedata

import numpy as np
from numpy.typing import NDArray

from fastbatch._core.fill import CONTINUES_WORD, OPEN_ENDED
from fastbatch.collators.settings import Tokenizer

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


def word_traits(tokenizer: Tokenizer, size: int) -> NDArray[np.uint8]:
    """For each id: whether it can continue a word, and whether a word can go on after it."""
    vocabulary = {token: i for token, i in tokenizer.get_vocab().items() if token and i < size}
    counts = {mark: sum(token.startswith(mark) for token in vocabulary) for mark in _MARKS}
    mark = max(counts, key=counts.__getitem__)
    if not counts[mark]:
        raise ValueError(
            "whole_word_mask needs a WordPiece, byte-level BPE or SentencePiece vocabulary, "
            "and this one does not mark where words start. Pass whole_word_mask=False."
        )
    is_letter = _is_letter_byte if mark == _BYTE_SPACE else _is_letter
    traits = np.zeros(size, np.uint8)
    for token, i in vocabulary.items():
        if mark == _INSIDE_MARK:
            continues, open_ended = token.startswith(mark), True
        else:
            continues, open_ended = is_letter(token[0]), is_letter(token[-1]) or token == mark
        traits[i] = continues * CONTINUES_WORD | open_ended * OPEN_ENDED
    return traits
