"""What iterable datasets need to agree across DataLoader workers."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker

from fastbatch._core.passes import OUTER_PASS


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
    outer, info = OUTER_PASS.get(), get_worker_info()
    return outer[1] if outer else 0 if info is None else info.num_workers


@contextmanager
def as_only_reader(epoch: int) -> Iterator[None]:
    """Hides the worker from a source, so that it yields all its rows whether or not it can shard itself."""
    outer = OUTER_PASS.set((epoch, _workers()))
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info
        OUTER_PASS.reset(outer)
