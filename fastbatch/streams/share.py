"""Reading a stream so that every worker and rank sees the same rows in the same order, and takes its own."""

import io
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from fastbatch._core.passes import OUTER_PASS
from fastbatch._core.plans import stream_key
from fastbatch.planning.cursor import Cursor, State
from fastbatch.streams import upstream
from fastbatch.table.row_source import Row

BLOCK_ROWS = 256


class Share(Cursor[tuple[int, Row]]):
    """For `turn` = (reader, readers): every `readers`-th row with its number. It resumes by reading the source again.

    With a `seed`, the source sees no worker, and runs under global random generators seeded by that and `epoch`. So
    one that shuffles without a seed has one order for all readers. They are swapped in for a block at a time.
    """

    def __init__(
        self,
        rows: Callable[[], Iterable[Row]],
        turn: tuple[int, int],
        seed: int | None,
        epoch: int,
        block: int = BLOCK_ROWS,
    ) -> None:
        self._open, self._turn, self._seed, self._epoch, self._block_rows = rows, turn, seed, epoch, block
        self.load_state_dict({"taken": 0})

    def state_dict(self) -> State:
        return {"taken": self._taken}

    def load_state_dict(self, state: State) -> None:
        self._taken, seed = state["taken"], stream_key(self._seed or 0, self._epoch, "source") % 2**32
        self._rows: Iterator[tuple[int, Row]] | None = None
        self._block: deque[tuple[int, Row]] = deque()
        for_torch = torch.Generator().manual_seed(seed).get_state()
        self._random = random.Random(seed).getstate(), np.random.RandomState(seed).get_state(), for_torch

    def __next__(self) -> tuple[int, Row]:
        if not self._block:
            first, readers = self._turn[0] + self._taken * self._turn[1], self._turn[1]
            with nullcontext() if self._seed is None else self._as_only_reader():
                self._rows = self._rows or islice(enumerate(self._open()), first, None, readers)
                self._block.extend(islice(self._rows, self._block_rows))
        if not self._block:
            raise StopIteration
        self._taken += 1
        return self._block.popleft()

    @contextmanager
    def _as_only_reader(self) -> Iterator[None]:
        outer, token = _swap_random_state(self._random), OUTER_PASS.set((self._epoch, _workers()))
        try:
            with upstream.worker_hidden():
                yield
        finally:
            OUTER_PASS.reset(token)
            self._random = _swap_random_state(outer)


def _swap_random_state(state: tuple[Any, ...]) -> tuple[Any, ...]:
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    return before


def worker_turn() -> tuple[int, int]:
    """This worker's number and the number of workers; (0, 1) outside a worker."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def _workers() -> int:
    outer, info = OUTER_PASS.get(), get_worker_info()
    return outer[1] if outer else 0 if info is None else info.num_workers


def at_epoch(source: Iterable[Row], epoch: int) -> Iterable[Row]:
    """The source, told the epoch if it wants to know."""
    if upstream.is_streaming_dataset(source):
        source = upstream.later_by(source, epoch)
    elif hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    return source


def is_single_use(source: object) -> bool:
    return isinstance(source, Iterator) and not isinstance(source, IterableDataset)


def check_first_use(source: object, what: str, used: bool) -> None:
    # A forked worker would also move an open file on, unknown to its parent.
    if is_single_use(source) and (used or _workers() > (0 if isinstance(source, io.IOBase) else 1)):
        raise ValueError(
            f"{what} is a generator, iterator or open file, and can be read only once, by one process. "
            "For several epochs or workers, pass an object whose __iter__ starts the rows anew."
        )
