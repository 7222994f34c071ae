"""How many of a random batch's tokens repeat a prefix of another sequence in it."""

from collections.abc import Callable

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.plans import stream_key
from fastbatch.planning.prefixes import sorted_by_prefix

# Gives the sequences of each of these rows: one for a chat, two for a pair, and more for a group.
Read = Callable[[Int64s], list[list[Array]]]
MOST_KEPT_TOKENS = 1_000_000


class Repeats:
    """It keeps the rows with the lowest tickets. Those are a random sample, and in their order make random batches."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(stream_key("repeats"))
        self._tickets, self._sizes, self._rows = np.zeros(0), np.zeros(0), list[list[Array]]()
        self._limit = 1.0

    @property
    def rows(self) -> int:
        return len(self._rows)

    def add(self, sizes: Array, read: Read) -> None:
        """`sizes` has the tokens of each of some rows, of which only the kept ones are read."""
        drawn = self._random.random(len(sizes))
        if not len(new := np.flatnonzero(drawn < self._limit)):
            return
        tickets, sizes = np.append(self._tickets, drawn[new]), np.append(self._sizes, np.maximum(sizes[new], 1))
        order = tickets.argsort()
        count = max(int(sizes[order].cumsum().searchsorted(MOST_KEPT_TOKENS, side="right")), 1)
        self._limit = tickets[order[count]] if count < len(order) else self._limit
        kept = np.sort(order[:count])
        earlier = kept < self.rows
        added = [] if earlier.all() else read(new[kept[~earlier] - self.rows])
        self._rows = [self._rows[i] for i in kept[earlier]] + added
        self._tickets, self._sizes = tickets[kept], sizes[kept]

    def share(self, batch_size: int, max_length: int | None) -> float:
        order, shared, tokens = self._tickets.argsort(), 0, 0
        for start in range(0, self.rows, batch_size):
            lines = [line[:max_length] for row in order[start : start + batch_size] for line in self._rows[row]]
            shared, tokens = shared + int(sorted_by_prefix(lines)[1].sum()), tokens + sum(map(len, lines))
        return shared / max(tokens, 1)
