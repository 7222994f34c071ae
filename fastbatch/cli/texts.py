"""Measuring columns of text or of chats, with each row's answers if it has several."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch.cli.counting import chats_among, holds_its_prompt, sequences, with_answers
from fastbatch.cli.reading.blocks import Block
from fastbatch.reporting.savings import Measured
from fastbatch.table.parts import Part


class Texts:
    """A row has one sequence of the columns `names`, or one for each of its answers, which goes on from them."""

    def __init__(self, first: Block, names: Sequence[str], answers: Sequence[str], tokenizer: Any) -> None:
        """The first block decides for all which columns hold chats."""
        self._names, self._tokenizer, self._of_chats = names, tokenizer, chats_among(first, names)
        # For each column of answers, the columns of its sequences.
        self._answers: dict[str, list[str]] = {}
        for name in answers:
            expanded, _ = with_answers(first, name)
            self._of_chats |= chats_among(expanded, [name])
            is_whole = name in self._of_chats and holds_its_prompt(expanded, name)
            self._answers[name] = [name] if is_whole else [*names, name]

    def measured(self, block: Block) -> Measured:
        def read(rows: Int64s) -> list[list[Array]]:
            return self._by_row(block.taken(rows.tolist()), self._numbered)

        if self._answers:
            return Measured([Part.of([(max(lengths), lengths) for lengths in self._by_row(block, len)])], read)
        lengths = np.fromiter(map(len, self._sequences(block, self._names)), np.int64)
        return Measured([Part(lengths, lengths)], read)

    def _sequences(self, block: Block, names: Sequence[str]) -> Iterator[list[Any]]:
        return sequences(block, names, self._of_chats, self._tokenizer)

    def _by_row(self, block: Block, keep: Callable[[list[Any]], Any]) -> list[list[Any]]:
        if not self._answers:
            return [[keep(tokens)] for tokens in self._sequences(block, self._names)]
        kept: list[list[Any]] = [[] for _ in block.places]
        for name, columns in self._answers.items():
            expanded, rows = with_answers(block, name)
            for row, tokens in zip(rows, self._sequences(expanded, columns), strict=True):
                kept[row].append(keep(tokens))
        return kept

    def _numbered(self, tokens: list[Any]) -> Array:
        return np.fromiter(map(hash, tokens) if self._tokenizer is None else tokens, np.int64)
