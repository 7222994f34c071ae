"""Packs: rows that share a line of fixed capacity."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from fastbatch._core.arguments import Array, Int32s, Int64s, one_of, round_up, token_limit, whole_number
from fastbatch._core.buffers import MAX_ROWS
from fastbatch._core.packs import MAX_CAPACITY, Packing, trade_rows
from fastbatch._core.plans import shuffle_segments
from fastbatch.planning.cost import Cost, across
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner, Spec, every, refuse_long_rows, sorted_within, split_tail
from fastbatch.planning.sizes import as_sizes

# Effort is counted in operations, never in seconds, so that every rank finds the same packs.
_SLACK_EFFORT = 100_000_000
_RELAXED_EFFORT = 3_000_000_000
# The linear program is skipped where it could save less than one pack in this many.
_NEGLIGIBLE = 2_000
# With fewer rows a length than this, shuffling equal lengths changes too few packs.
_FEW_TIES = 8
# With fewer rows a pack than this, their lengths decide which can meet, and refilling finds no other way.
_FEW_MATES = 3
# Fractions are packed in whole ticks, of which a pack holds about this many.
_PACK_TICKS = 1 << 18


def fewest_packs(lengths: Int32s, counts: Int64s, capacity: int) -> Packing:
    """The best of three methods, each tried only while a lower bound leaves room to gain."""
    start = Packing(lengths, counts, capacity)
    bound = max(-(-int(lengths @ counts) // capacity), int(counts[lengths > capacity // 2].sum()))

    def finished(packing: Packing) -> Packing:
        plain = packing.copy().best_fit()
        if len(plain) == bound:
            return plain
        return min(plain, packing.copy().least_slack(_SLACK_EFFORT).best_fit(), key=len)

    best = finished(start)
    if (len(best) - bound) * _NEGLIGIBLE > bound and len(start.relaxed(_RELAXED_EFFORT)):
        best = min(best, finished(start), key=len)
    return best


@dataclass(frozen=True)
class PackSpec(Spec):
    """See `PackingSampler`."""

    capacity: int
    batch_size: int = 1
    too_long: str = "error"

    def __post_init__(self) -> None:
        vars(self).update(
            capacity=token_limit("capacity", self.capacity, MAX_CAPACITY),
            batch_size=whole_number("batch_size", self.batch_size, most=MAX_ROWS),
            too_long=one_of("too_long", self.too_long, "error", "drop"),
        )
        super().__post_init__()

    @property
    def cost(self) -> Cost:
        return Cost()

    def planner(self, sizes: object, world_size: int = 1) -> "PackPlanner":
        return PackPlanner(self, as_sizes(sizes), world_size)


class PackPlanner(Planner):
    spec: PackSpec

    def __init__(self, spec: PackSpec, sizes: Array, world_size: int) -> None:
        super().__init__(spec, sizes, world_size)
        self._lengths, self._capacity = _whole_lengths(across(sizes), spec.capacity)
        if spec.too_long == "error" and self._lengths.max(initial=0) > self._capacity:
            remedy = 'cut the rows with Table.split, or pass too_long="drop" to PackingSampler'
            refuse_long_rows(sizes, self._lengths > self._capacity, spec.cost, "capacity", spec.capacity, remedy)
        self._order, self._runs, self.too_long_rows = sorted_within(self._lengths, self._lengths, self._capacity)
        kinds, counts = self._lengths[self._order[self._runs[:-1]]], np.diff(self._runs)
        self._filled_rows = int(counts[kinds > 0].sum())
        self._packing = fewest_packs(kinds[kinds > 0], counts[kinds > 0], self._capacity)

        packs = len(self._packing) or min(len(self._order), 1)
        if spec.drop_last:
            packs -= packs % (self.spec.batch_size * self.world_size)
        self._packs = packs
        self.batches = round_up(-(-packs // self.spec.batch_size), self.world_size)
        if self.batches > packs:
            self.evened_out(self._deal(0)[1])  # Raises here, not in the first epoch, if packs cannot be split.

    def _deal(self, epoch: int) -> tuple[Int64s, Int64s]:
        order = shuffle_segments(self._order, self._runs, self.key(epoch, "ties"), quick=self.spec.version > 1)
        filled, empty = order[: self._filled_rows], order[self._filled_rows :]
        refills = self.spec.version > 1 and len(filled) >= _FEW_MATES * len(self._packing)
        packing = self._packing.refilled(self.key(epoch, "mates")) if refills else self._packing
        indices, offsets = packing.deal(filled, self.key(epoch, "packs"))
        if len(filled) < _FEW_TIES * len(self._runs):
            trade_rows(self._lengths, filled, indices, offsets, self._capacity, self.key(epoch, "trades"))
        if len(empty):
            # Empty rows take no room, so the last pack has space for them all.
            indices = np.concatenate([indices, empty])
            offsets = np.append(offsets[: max(len(offsets) - 1, 1)], len(indices))
        return indices, offsets

    def plan(self, epoch: int) -> Plan:
        indices, packs = self._deal(epoch)
        packs = packs[: self._packs + 1]
        if self.batches > self._packs:
            offsets = split_tail(packs, self.batches, self.world_size)
        elif self.spec.batch_size == 1:
            offsets = packs
        else:
            offsets = packs[split_tail(every(self.spec.batch_size, self._packs), self.batches, self.world_size)]
        return Plan(indices[: packs[-1]], offsets, np.concatenate([self.too_long_rows, indices[packs[-1] :]]))

    def computed(self, plan: Plan) -> float:
        return max(self._packs, self.batches) * self.spec.capacity


def _whole_lengths(lengths: Array, capacity: int) -> tuple[Int32s, int]:
    if lengths.dtype == np.int32:
        return lengths, capacity
    per_token = 1 << max((_PACK_TICKS // capacity).bit_length() - 1, 0) if lengths.dtype.kind == "f" else 1
    return np.ceil(np.minimum(lengths, capacity + 1) * per_token).astype(np.int32), capacity * per_token


def pack(lengths: ArrayLike, capacity: int, *, seed: int = 0) -> Plan:
    """Groups rows into packs of at most `capacity` tokens, never more than best-fit decreasing needs.

    >>> len(pack([5, 3, 4, 2, 2], capacity=8))
    2
    """
    return PackSpec(capacity, seed=seed).planner(lengths).plan(0)


def quick_packs(sizes: Array, capacity: int, key: int) -> list[list[int]]:
    """Packs by best fit alone, in random order. A stream packs often, and keeps its poorest packs back."""
    lengths, capacity = _whole_lengths(across(sizes), capacity)
    order, runs, _ = sorted_within(lengths, lengths, capacity)
    kinds, counts = lengths[order[runs[:-1]]], np.diff(runs)
    order, filled = shuffle_segments(order, runs, key, quick=True), int(counts[kinds > 0].sum())
    packing = Packing(kinds[kinds > 0], counts[kinds > 0], capacity).best_fit()
    packing = packing.refilled(key ^ 1) if filled >= _FEW_MATES * len(packing) else packing
    indices, offsets = (array.tolist() for array in packing.deal(order[:filled], key))
    packs = [indices[start:end] for start, end in pairwise(offsets)] or [[]]
    packs[-1] += order[filled:].tolist()
    return packs
