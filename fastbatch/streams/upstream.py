"""The private names of torch and `datasets` that streams lean on. `tests/streams/test_upstream.py` pins each."""

import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeGuard

from torch.utils.data._utils import worker

from fastbatch._core.overriding import overridden

if TYPE_CHECKING:
    from datasets import IterableDataset


def is_streaming_dataset(source: object) -> "TypeGuard[IterableDataset]":
    return "datasets" in sys.modules and isinstance(source, sys.modules["datasets"].IterableDataset)


def split_of(source: object) -> tuple[int, int] | None:
    """The rank and the number of ranks that `split_dataset_by_node` gave it."""
    split = source._distributed if is_streaming_dataset(source) else None
    return split and (split.rank, split.world_size)


def later_by(dataset: "IterableDataset", epochs: int) -> "IterableDataset":
    """A copy. Its own counter is shared by the workers, which would each add to it, and copy.copy would share it."""
    own = object.__new__(type(dataset))
    vars(own).update(vars(dataset), _epoch=epochs + dataset.epoch)
    return own


def worker_hidden() -> AbstractContextManager[None]:
    """A source then yields all its rows, whether or not it can shard itself."""
    return overridden(worker, _worker_info=None)
