"""Reading a stream so that every worker and rank sees the same rows in the same order."""

import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from fastbatch._core.plans import stream_key
from fastbatch.streams.sources import as_only_reader


def _random_state() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


def read_share(
    open_rows: Callable[[], Iterator[Any]], reader: int, readers: int, block_rows: int, seed: int, epoch: int
) -> Iterator[tuple[int, Any]]:
    """Every `readers`-th row with its number, from row `reader` on.

    The source runs under global random generators seeded by `seed` and `epoch`, so one that shuffles without a
    seed still has one order for all readers. They are swapped in for a block of rows at a time.
    """
    seed = stream_key(seed, epoch, "source") % 2**32
    state = (
        random.Random(seed).getstate(),
        np.random.RandomState(seed).get_state(),
        torch.Generator().manual_seed(seed).get_state(),
    )
    rows: Iterator[tuple[int, Any]] | None = None
    while True:
        outer = _random_state()
        _set_random_state(state)
        try:
            with as_only_reader(epoch):
                rows = rows or islice(enumerate(open_rows()), reader, None, readers)
                block = list(islice(rows, block_rows))
        finally:
            state = _random_state()
            _set_random_state(outer)
        yield from block
        if len(block) < block_rows:
            return
