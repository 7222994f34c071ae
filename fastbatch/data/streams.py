"""What iterable datasets need to agree across DataLoader workers."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker

from fastbatch._core.arguments import whole_number
from fastbatch._core.plans import stream_key

_EPOCH_BITS = 31
# While a stream reads its source: its epoch, and how many workers it hides.
_outer_pass: ContextVar[tuple[int, int] | None] = ContextVar("outer_pass", default=None)


class SharedEpoch:
    """Counts passes over a loader, in memory that its workers share, persistent or not.

    One word holds the next epoch and a token for the pass that raised it. All workers of a pass
    have the same token, so only the first moves the count, and a tie writes the same word twice.
    """

    def __init__(self) -> None:
        self._word = torch.zeros((), dtype=torch.int64).share_memory_()
        self._passes_here = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._word.share_memory_()  # A plain pickle or copy has private memory.

    def set(self, epoch: int) -> None:
        self._word.fill_(whole_number("epoch", epoch, 0, 2**_EPOCH_BITS - 2))

    def begin_pass(self) -> int:
        """This pass's epoch. Inside another stream it is that one's, on which all its readers agree."""
        if outer := _outer_pass.get():
            return outer[0]
        info, token = get_worker_info(), 0
        if info is not None:
            self._passes_here += 1
            token = stream_key(info.seed - info.id, self._passes_here) % (2**32 - 1) + 1
        last_token, epoch = divmod(int(self._word), 1 << _EPOCH_BITS)
        if token and token == last_token:
            return epoch - 1
        self._word.fill_(token * 2**_EPOCH_BITS + epoch + 1)
        return epoch


def worker_share() -> tuple[int, int]:
    """This worker's number and the number of workers; (0, 1) outside a worker."""
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def is_streaming_dataset(source: object) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(source, datasets.IterableDataset)


def at_epoch(source: Any, epoch: int) -> Any:
    """The source, told the epoch if it wants to know."""
    if is_streaming_dataset(source):
        # Its own counter is shared by the workers, which would each add to it.
        # copy.copy would share the attribute dict as well.
        own = object.__new__(type(source))
        vars(own).update(vars(source), _epoch=epoch + source.epoch)
        return own
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    return source


def is_single_use(source: object) -> bool:
    return isinstance(source, Iterator) and not isinstance(source, IterableDataset)


def check_first_use(source: object, what: str, used: bool) -> None:
    workers = _workers()
    # A forked worker would also move an open file on, unknown to its parent.
    if is_single_use(source) and (used or workers > (0 if isinstance(source, io.IOBase) else 1)):
        raise ValueError(
            f"{what} is a generator, iterator or open file, and can be read only once, by one process. "
            "For several epochs or workers, pass an object whose __iter__ starts the rows anew."
        )


def _workers() -> int:
    outer, info = _outer_pass.get(), get_worker_info()
    return outer[1] if outer else 0 if info is None else info.num_workers


@contextmanager
def as_only_reader(epoch: int) -> Iterator[None]:
    """Hides the worker from a source, so that it yields all its rows whether or not it can shard itself."""
    outer = _outer_pass.set((epoch, _workers()))
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info
        _outer_pass.reset(outer)
