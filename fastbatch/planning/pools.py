"""Giving up a little padding, so that rows meet other rows in each epoch."""

from collections.abc import Callable

import numpy as np

from fastbatch._core.arguments import Int32s, Int64s
from fastbatch._core.parts import Pools, Widths
from fastbatch.planning.cost import NO_LIMIT, across, padded

# Pools may always add this share of the sorted batches' cost as padding.
_FREELY = 0.005
# While the mean pool has fewer batches than this, they may add more. Unless a budget bounds the batches,
# that is also held to a share of the padding that there is anyway.
_ENOUGH_BATCHES, _OF_PADDING, _AT_MOST = 2.5, 0.8, 0.03
# No pool is worth more padding than this share of a batch.
_HIGHEST_PRICE = 0.5


def affordable_pools(widest: Int32s, offsets: Int64s, budget: int, real: Callable[[], int], key: int) -> Pools:
    """`real` gives the rows' cost without padding, and is seldom needed.

    All pools have one price, so the padding goes where lengths lie closest and buys the most. Rows of several
    parts get new mates from each epoch's tiles too, and so need no more than is given freely.
    """
    total = float(padded(np.diff(offsets), across(widest)).sum())
    batches, price = Widths(widest), _HIGHEST_PRICE * total / max(len(widest), 1)
    pools = Pools(batches, offsets, budget, price, key)
    free = most = _FREELY * total
    if pools.added > free and widest.ndim == 1:
        most = max(free, min(_OF_PADDING * (total - real()) if budget == NO_LIMIT else total, _AT_MOST * total))
    while pools.added > (free if len(widest) > _ENOUGH_BATCHES * pools.groups else most):
        price *= min(0.9, most / pools.added) ** 1.5
        pools = Pools(batches, offsets, budget, price, key)
    return pools
