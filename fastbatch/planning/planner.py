"""What every planner shares: checked lengths, equal steps on all ranks, and the order of steps."""

import heapq
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array, Int32s, Int64s, rank_among, round_up
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS, as_array
from fastbatch._core.lists import read_integers
from fastbatch._core.plans import gather_batches, narrow, sample, shuffle_segments, sort_rows, stream_key
from fastbatch.planning.cursor import State
from fastbatch.planning.plan import Plan
from fastbatch.planning.spec import Spec


class UnevenRanks(ValueError):
    """There are too few rows to give every rank as many batches."""


class Planner(ABC):
    """Makes each epoch's plan. `batches`, for all ranks together, is the same in every epoch."""

    batches: int
    # The rows that every epoch leaves out.
    too_long_rows: Int32s = np.zeros(0, np.int32)

    def __init__(self, spec: Spec, sizes: Int32s, world_size: int) -> None:
        self.spec, self.sizes, self.world_size = spec, sizes, rank_among(0, world_size)[1]

    def __setstate__(self, state: State) -> None:
        if "options" in state:  # Pickled by the first release.
            options = state["options"] | {"drop_last": state["drop_last"], "seed": state["seed"]}
            spec = Spec.from_json({"plan_version": 1, "options": options})
            state = vars(spec.planner(state["sizes"], state["world_size"]))
        vars(self).update(state)

    @abstractmethod
    def plan(self, epoch: int) -> Plan: ...

    def computed(self, plan: Plan) -> int:
        """The tokens of a plan's batches, padding included."""
        return int(self.spec.cost.of_batches(self.sizes[plan.indices], plan.offsets).sum())

    def key(self, epoch: int, purpose: str) -> int:
        return stream_key(self.spec.seed, epoch, purpose)

    def evened_out(self, offsets: Int64s) -> Int64s:
        """Splits the last batches until every rank has as many."""
        batches = len(offsets) - 1
        wanted = round_up(batches, self.world_size)
        if wanted > offsets[-1]:
            raise UnevenRanks(
                f"{offsets[-1]:,} rows in {batches:,} batches cannot give {self.world_size} ranks equally many "
                "batches without repeating a row. Pass drop_last=True (dataloader_drop_last in Trainer), "
                "or use larger batches or fewer ranks."
            )
        return split_tail(offsets, wanted, self.world_size)

    def whole_steps(self, batches: int, epoch: int) -> Int64s:
        """Which of the batches to keep, in order, so that they fill their steps."""
        spare = sample(batches, batches % self.world_size, self.key(epoch, "spare"))
        kept = np.arange(batches, dtype=np.int64)
        return np.delete(kept, spare) if len(spare) else kept

    def shuffled_steps(self, batches: Int64s, costs: Array, epoch: int) -> Int64s:
        """Neighbouring batches share a step. The costliest step is first, so a lack of memory shows at once."""
        steps = batches.reshape(-1, self.world_size)
        order = permutation(len(steps), self.key(epoch, "steps"))
        if len(order):
            first = costs[batches].reshape(steps.shape).max(axis=1)[order].argmax()
            order[[0, first]] = order[[first, 0]]
        return steps[order].ravel()


def as_lengths(lengths: object, what: str = "length") -> Int32s:
    """A checked copy, so that later changes to the caller's array cannot spoil a plan."""
    array: Array | None = read_integers(lengths)
    if array is None:
        if not hasattr(lengths, "__len__"):
            raise ValueError(f"Expected a {what} for each row, not {type(lengths).__name__}: see fb.lengths_of.")
        if len(lengths) > MAX_ROWS:
            raise ValueError(f"There are {len(lengths):,} rows; a plan holds at most {MAX_ROWS:,}. Shard them.")
        array = _as_numbers(lengths, what)
    if array.dtype == np.int64 and (narrowed := narrow(array)) is not None:
        return narrowed
    if array.size and not 0 <= array.min() <= array.max() <= MAX_LENGTH:
        row = np.argmax((array < 0) | (array > MAX_LENGTH))
        raise ValueError(f"row {row} has the {what} {array[row]:,}. Each must lie between 0 and {MAX_LENGTH:,}.")
    return array.astype(np.int32)


def _as_numbers(lengths: Any, what: str) -> Array:
    if hasattr(lengths, "__array__"):
        array = as_array(lengths)
        if array.ndim == 1 and array.dtype.kind in "iu":
            return array
        lengths = array.tolist()
    numbers = np.empty(len(lengths), object)
    for row, value in enumerate(lengths):
        if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "ndim", 0) > 0:
            raise ValueError(
                f"row {row} has the {what} {repr(value)[:40]}, which is not an integer. "
                "Pass one integer a row, as fb.lengths_of(dataset) gives."
            )
        numbers[row] = int(value)
    return numbers


def refuse_long_rows(lengths: Int32s, widths: Int32s, name: str, limit: int, remedy: str) -> None:
    if not len(widths) or widths.max() <= limit:
        return
    rows = np.flatnonzero(widths > limit)
    row = rows[0]
    padded = f" ({widths[row]:,} when padded)" if widths[row] != lengths[row] else ""
    raise ValueError(
        f"row {row} has {lengths[row]:,} tokens{padded}, more than {name}={limit:,} "
        f"({len(rows):,} {'row does' if len(rows) == 1 else 'rows do'}). Raise {name}, {remedy}."
    )


def sorted_within(lengths: Int32s, widths: Int32s, limit: int | None) -> tuple[Int32s, Int64s, Int32s]:
    """The sorted rows no wider than the limit, the offsets of their runs of equal length, and the other rows."""
    order, runs = sort_rows(lengths)
    skipped = 0 if limit is None else np.count_nonzero(widths[order[runs[:-1]]] > limit)
    return order[runs[skipped] :], runs[skipped:] - runs[skipped], order[: runs[skipped]]


def permutation(size: int, key: int) -> Int32s:
    return shuffle_segments(None, np.array([0, size], np.int64), key)


def every(size: int, total: int) -> Int64s:
    """The offsets of batches of `size`, the last of which may be short."""
    return np.append(np.arange(0, total, size, dtype=np.int64), total)


def split_tail(offsets: Int64s, wanted: int, world_size: int) -> Int64s:
    """Splits batches, in as few of the last steps as possible, until there are `wanted`."""
    batches = len(offsets) - 1
    extra = wanted - batches
    if not extra:
        return offsets
    # From the start of step s on, there must be a row for each batch that is wanted there.
    step_starts = np.arange(0, batches, world_size)
    first = step_starts[offsets[-1] - offsets[step_starts] >= wanted - step_starts][-1]
    sizes = np.diff(offsets[first:])
    largest = [(-float(sizes[i]), int(first + i), 1) for i in np.argsort(-sizes, kind="stable")[:extra]]
    for _ in range(extra):
        _, batch, parts = largest[0]
        heapq.heapreplace(largest, (-sizes[batch - first] / (parts + 1), batch, parts + 1))
    cuts = [offsets[batch] + sizes[batch - first] * np.arange(1, parts) // parts for _, batch, parts in largest]
    return np.sort(np.concatenate([offsets, *cuts]))


def rows_outside(order: Int32s, offsets: Int64s, kept: Int64s) -> Int64s:
    """The rows of the batches that are not kept."""
    left_out = np.ones(len(offsets) - 1, bool)
    left_out[kept] = False
    return gather_batches(order, offsets, np.flatnonzero(left_out))[0]
