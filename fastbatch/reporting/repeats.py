"""What `attach` makes of random batches: its passes, and their tokens once a shared prefix counts only once."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.plans import stream_key
from fastbatch.planning.cost import Padded
from fastbatch.planning.plan import Plan
from fastbatch.planning.prefixes import LEAST_SHARED, sorted_by_prefix
from fastbatch.reporting.advice import helps
from fastbatch.table.parts import Part, padded_sizes

# Gives the sequences of each of these rows: one for a chat, two for a pair, and more for a group.
Read = Callable[[Int64s], list[list[Array]]]
MOST_KEPT_TOKENS = 1_000_000


def _passes(padded: Sequence[int], accumulation: int, tokens: Callable[[int, int], int]) -> Iterator[int]:
    """Gives the tokens of each pass. `padded` has each batch's size, and `tokens(start, stop)` counts a run of them.

    A pass holds consecutive batches of a step, up to as many tokens as the largest padded batch so far. A batch that
    runs by itself keeps its padding if it has next to none.
    """
    bound = 0
    for start in range(0, len(padded), accumulation):
        end = min(start + accumulation, len(padded))
        bound = max(bound, *padded[start:end])
        while start < end:
            stop = start + 1 + bisect_right(range(start + 2, end + 1), bound, key=partial(tokens, start))
            keeps_padding = stop == start + 1 and not helps(padded[start], tokens(start, stop))
            yield padded[start] if keeps_padding else tokens(start, stop)
            start = stop


def shares_left(part: Part, plan: Plan, accumulation: int) -> tuple[float, float]:
    """Gives the share of the real tokens that is computed if no prefix is shared, and the passes for each batch."""
    padded = Padded().of_batches(padded_sizes([part])[plan.indices], plan.offsets).tolist()
    before = np.append(0, part.by_row(np.add)[plan.indices].cumsum())[plan.offsets].tolist()
    made = [*_passes(padded, accumulation, lambda start, stop: before[stop] - before[start])]
    return sum(made) / (before[-1] or 1), len(made) / len(plan)


class Repeats:
    """Keeps the rows with the lowest tickets. Those are a random sample, and in their order make random batches."""

    def __init__(self, max_length: int | None) -> None:
        self._random, self._max_length = np.random.default_rng(stream_key("repeats")), max_length
        self._tickets, self._sizes, self.rows = np.zeros(0), np.zeros(0), list[list[Array]]()
        self._limit = 1.0

    def add(self, sizes: Array, read: Read) -> None:
        """Takes some rows by the places that each needs in a batch, and reads only those that it keeps."""
        drawn = self._random.random(len(sizes))
        if not len(new := np.flatnonzero(drawn < self._limit)):
            return
        tickets, sizes = np.append(self._tickets, drawn[new]), np.append(self._sizes, np.maximum(sizes[new], 1))
        order = tickets.argsort()
        count = max(int(sizes[order].cumsum().searchsorted(MOST_KEPT_TOKENS, side="right")), 1)
        self._limit = tickets[order[count]] if count < len(order) else self._limit
        kept = np.sort(order[:count])
        earlier = kept < len(self.rows)
        added = [] if earlier.all() else read(new[kept[~earlier] - len(self.rows)])
        cut = [[line[: self._max_length].copy() for line in row] for row in added]
        self.rows, self._tickets, self._sizes = [self.rows[i] for i in kept[earlier]] + cut, tickets[kept], sizes[kept]

    def shares_left(self, batch_size: int, accumulation: int) -> tuple[float, float]:
        """Gives the share of the real tokens that a causal model computes, and its passes for each batch."""
        batches = np.split(self._tickets.argsort(), range(batch_size, len(self.rows), batch_size))

        @cache
        def distinct(start: int, stop: int) -> int:
            lines = [line for row in chain(*batches[start:stop]) for line in self.rows[row]]
            tokens, shared = sum(map(len, lines)), int(sorted_by_prefix(lines)[1].sum())
            return tokens - shared if shared >= LEAST_SHARED * tokens else tokens

        made = [*_passes([len(rows) * self._sizes[rows].max(initial=0) for rows in batches], accumulation, distinct)]
        real = sum(map(len, chain(*self.rows)))
        return sum(made) / real if real else 1, len(made) / len(batches)
