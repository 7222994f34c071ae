"""Rows that begin alike, whose common tokens a causal model needs to compute only once."""

from collections.abc import Sequence

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.layout import sort_prefixes

# Below this share of the tokens, sharing them costs what it saves.
LEAST_SHARED = 0.05


def sorted_by_prefix(rows: Sequence[Array]) -> tuple[Int64s, Int64s]:
    """Their order, and how many tokens each then shares with the one before."""
    offsets = np.cumsum([0, *map(len, rows)])
    return sort_prefixes(np.concatenate([np.zeros(0, np.int64), *rows], dtype=np.int64, casting="unsafe"), offsets)
