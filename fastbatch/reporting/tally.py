"""Exact totals of any number of rows, and as many of the rows as plans need."""

from collections import Counter

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.plans import stream_key
from fastbatch.planning.cost import across
from fastbatch.table.parts import Part, padded_sizes

# Past this, plans are made of a sample.
MOST_PLANNED_ROWS = 1_000_000


class Tally:
    """Rows are cut to `max_length`, if there is one. `given` counts their tokens before that, and `real` after it."""

    def __init__(self, max_length: int | None) -> None:
        self.max_length = max_length
        self.rows = self.cut_rows = 0
        self.given = self.real = self.stored_places = 0.0
        self.has_padding = False
        # For each part, its widest row and its most choices.
        self.widest: Array = np.zeros(1)
        self.most_lines: Array = np.ones(1, np.int64)
        # The length and the number of the longest row, once it is cut.
        self.longest = 0, 0
        self._rows_of_length: Counter[float] = Counter()
        # Each block's kept rows, with their tickets. A row is kept if its ticket is below the share.
        self._kept: list[tuple[list[Part], Array]] = []
        self._share, self._kept_rows = 1.0, 0
        # Not a seed that the rows may have been drawn with.
        self._tickets = np.random.default_rng(stream_key("report"))

    def add(self, stored: list[Part], counts: Int64s | None = None) -> None:
        """With `counts`, each row stands for that many, and has one line."""
        if counts is not None:
            stored, counts = [_rows_of(part, counts > 0) for part in stored], counts[counts > 0]
        if not len(stored[0].lengths):
            return
        whole = [part.trimmed for part in stored]
        parts = self.cut(whole)
        lengths, cut_lengths = across(padded_sizes(whole)), across(padded_sizes(parts))
        times = np.ones(len(lengths), np.int64) if counts is None else counts

        def total(of_lines: Array) -> float:
            return float(of_lines.sum() if counts is None else of_lines @ counts.astype(np.float64))

        if cut_lengths.max() > self.longest[0]:
            self.longest = cut_lengths.max().item(), self.rows + int(times[: cut_lengths.argmax()].sum())
        self.cut_rows += int(times[lengths > cut_lengths].sum())
        self.real += sum(total(part.real) for part in parts)
        self.given += sum(total(part.real) for part in whole)
        self.stored_places += sum(total(part.lengths * (1 if part.lines is None else part.lines)) for part in stored)
        self.has_padding |= any(part.has_padding for part in stored)
        self.widest = np.maximum(self.widest, [part.lengths.max() for part in stored])
        self.most_lines = np.maximum(self.most_lines, [part.most_lines for part in stored])
        distinct, places = np.unique(lengths, return_inverse=True)
        rows_of_each = np.bincount(places, times).astype(np.int64)
        self._rows_of_length.update(dict(zip(distinct.tolist(), rows_of_each.tolist(), strict=True)))
        if counts is None:
            self._keep(stored, self._tickets.random(len(lengths), np.float32))
        else:
            self._keep_of_histogram(stored, counts)
        self.rows += int(times.sum())

    def cut(self, parts: list[Part]) -> list[Part]:
        return [part.within(self.max_length) for part in parts] if self.max_length else parts

    def spread(self) -> dict[str, float]:
        lengths, counts = map(np.array, zip(*sorted(self._rows_of_length.items()), strict=True))
        middle = lengths[counts.cumsum().searchsorted([(self.rows - 1) // 2, self.rows // 2], side="right")]
        mean = float((lengths * counts.astype(np.float64)).sum() / self.rows)
        return {"min": lengths[0].item(), "median": float(middle.mean()), "mean": mean, "max": lengths[-1].item()}

    def sample(self) -> list[Part]:
        """All rows if they came as one block, and else at most `MOST_PLANNED_ROWS`. They are as stored, and not cut."""
        return [_joined(pieces) for pieces in zip(*(parts for parts, _ in self._kept), strict=True)]

    def _keep(self, parts: list[Part], tickets: Array) -> None:
        self._kept.append(self._thinned(parts, tickets))
        self._kept_rows += len(self._kept[-1][1])
        while self.rows and self._kept_rows > MOST_PLANNED_ROWS:
            self._halve()

    def _keep_of_histogram(self, parts: list[Part], counts: Int64s) -> None:
        """Only the rows that are kept are ever made."""
        while self._kept_rows + (kept := self._tickets.binomial(counts, self._share)).sum() > MOST_PLANNED_ROWS:
            self._halve()
        rows = np.arange(len(counts)).repeat(kept)
        self._keep([_rows_of(part, rows) for part in parts], self._tickets.random(len(rows)) * self._share)

    def _halve(self) -> None:
        self._share /= 2
        self._kept = [self._thinned(*block) for block in self._kept]
        self._kept_rows = sum(len(tickets) for _, tickets in self._kept)

    def _thinned(self, parts: list[Part], tickets: Array) -> tuple[list[Part], Array]:
        kept = tickets < self._share
        return (parts, tickets) if kept.all() else ([_rows_of(part, kept) for part in parts], tickets[kept])


def _rows_of(part: Part, kept: Array) -> Part:
    if part.lines is None:
        return Part(part.lengths[kept], part.real[kept])
    return Part(part.lengths[kept], part.real[kept.repeat(part.lines)], part.lines[kept])


def _joined(parts: tuple[Part, ...]) -> Part:
    if len(parts) == 1:
        return parts[0]
    lengths, real = np.concatenate([part.lengths for part in parts]), np.concatenate([part.real for part in parts])
    if all(part.lines is None for part in parts):
        return Part(lengths, real)
    lines = [np.ones(len(part.lengths), np.int64) if part.lines is None else part.lines for part in parts]
    return Part(lengths, real, np.concatenate(lines))
