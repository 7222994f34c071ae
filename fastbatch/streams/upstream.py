"""The private parts of Python, torch, numpy and `datasets` that streams lean on. `tests/streams/` pins each."""

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from torch.utils.data._utils import worker

from fastbatch.common.overriding import overridden

if TYPE_CHECKING:
    from datasets import IterableDataset

# The steps of a pipeline, without the end of their names, that give the same rows shard by shard as on the whole.
_BY_SHARD = {"", "Arrow", "RebatchedArrow", "SelectColumnsIterable", "Formatted", "Mapped", "Filtered"}
_BY_SHARD |= {"BufferShuffled", "InterleavedShards", "VerticallyConcatenatedMultiSources"}


def is_streaming_dataset(source: object) -> "TypeGuard[IterableDataset]":
    return "datasets" in sys.modules and isinstance(source, sys.modules["datasets"].IterableDataset)


def split_of(source: object) -> tuple[int, int] | None:
    """The rank and the number of ranks that `split_dataset_by_node` gave it."""
    split = source._distributed if is_streaming_dataset(source) else None
    return split and (split.rank, split.world_size)


def later_by(dataset: "IterableDataset", epochs: int, whole: bool = False) -> "IterableDataset":
    """A copy, with its own epoch and its own place in each step. With `whole`, it is no longer split by node."""
    bare = object.__new__(type(dataset))
    vars(bare).update(vars(dataset), _epoch=epochs + dataset.epoch, _ex_iterable=_copied(dataset._ex_iterable))
    vars(bare).update({"_distributed": None} if whole else {})
    return bare


def _copied(step: Any) -> object:
    twin = copy.copy(step)
    if hasattr(step, "ex_iterable"):
        twin.ex_iterable = _copied(step.ex_iterable)
    if hasattr(step, "ex_iterables"):
        twin.ex_iterables = [*map(_copied, step.ex_iterables)]
    return twin


def _steps(last: Any) -> Iterator[tuple[str, Any]]:
    yield type(last).__name__.removesuffix("ExamplesIterable"), last
    for earlier in getattr(last, "ex_iterables", [last.ex_iterable] if hasattr(last, "ex_iterable") else []):
        yield from _steps(earlier)


def can_be_read_by_shard(dataset: "IterableDataset") -> bool:
    return all(
        name in _BY_SHARD and not any(getattr(step, option, False) for option in ("with_indices", "drop_last_batch"))
        for name, step in _steps(dataset._ex_iterable)
    )


def has_exact_state(dataset: "IterableDataset") -> bool:
    """Whether its state omits no rows. It omits those in a shuffle buffer, or in a batched map over Arrow tables."""
    return not any(
        getattr(step, "buffer_size", 1) > 1
        or (getattr(step, "batched", False) and getattr(getattr(step, "formatting", None), "is_table", False))
        for _, step in _steps(dataset._ex_iterable)
    )


def has_stored_tables(dataset: "IterableDataset") -> bool:
    """Whether it makes its rows, unformatted and from its start, of one source's Arrow tables as they are stored."""
    changed = any(name in ("Mapped", "Filtered") or "MultiSources" in name for name, _ in _steps(dataset._ex_iterable))
    is_plain = dataset._formatting is None and not dataset._starting_state_dict
    return is_plain and not changed and dataset._ex_iterable.iter_arrow is not None


def picks_rows_by_place(dataset: "IterableDataset") -> bool:
    """Another epoch would reorder the rows before a slice or a step that counts them, and bring in held-out ones."""
    steps = [*_steps(dataset._ex_iterable)]
    sliced = (earlier for name, step in steps if name in ("Skip", "Take") for _, earlier in _steps(step))
    return any(hasattr(step, "generator") for step in sliced) or any(
        getattr(step, "with_indices", False) for _, step in steps
    )


def generators_in(dataset: "IterableDataset") -> list[object]:
    return [step.generator for _, step in _steps(dataset._ex_iterable) if hasattr(step, "generator")]


def entropy_of(generator: object) -> object:
    """What a generator of numpy's was seeded with, if it still knows."""
    bits = getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", None)
    return getattr(getattr(bits, "seed_seq", None), "entropy", None)


def has_short_seed(generator: random.Random) -> bool:
    """Whether it still has the state that a seed gave it.

    This undoes the two rounds of the Mersenne Twister's `init_by_array`. That leaves the words of the seed, repeated to
    fill the state. Without a seed each word comes from the system, so none repeats.
    """
    state = np.array(random.Random.getstate(generator)[1][:-1], np.uint32)
    start = np.random.RandomState(19650218).get_state(legacy=False)["state"]["key"]
    first_round = (state[3:] + np.arange(3, 624, dtype=np.uint32)) ^ (state ^ state >> 30)[2:-1] * 1566083941
    words = first_round[1:] - (start[4:] ^ (first_round ^ first_round >> 30)[:-1] * 1664525)
    return len(np.unique(words)) < len(words) // 2


def worker_hidden() -> AbstractContextManager[None]:
    """A source then yields all its rows, whether or not it can shard itself."""
    return overridden(worker, _worker_info=None)
