"""Batches of rows that are alike in size: "uniform" and "sorted"."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastbatch._core import plans
from fastbatch._core.arguments import Array, Int32s, Int64s
from fastbatch._core.parts import Lineup, Pools, Widths
from fastbatch.planning.cost import NO_LIMIT, Ticks, across
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner, gathered, refuse_long_rows, sorted_within, split_tail

if TYPE_CHECKING:
    from fastbatch.planning.batches import BatchSpec

# Under a budget, up to this many batches keep one size, since only such batches can be pooled.
_ALIKE_BATCHES = 16
# Under a budget every tiling must be cut beforehand, to count its batches. Together they hold about this many rows.
_MOST_TILINGS, _TILED_ROWS = 16, 1 << 19
_SAMPLED_ROWS = 4096
# Pools may always add this share of the sorted batches' cost as padding.
_FREELY = 0.005
# While the mean pool has fewer batches than this, they may add more. Unless a budget bounds the batches,
# that is also held to a share of the padding that there is anyway.
_ENOUGH_BATCHES, _OF_PADDING, _AT_MOST = 2.5, 0.8, 0.03
# No pool is worth more padding than this share of a batch.
_HIGHEST_PRICE = 0.5


class Grouping(NamedTuple):
    """`widest` has each batch's greatest widths, and `spare` the rows that `drop_last` left out."""

    order: Int32s
    offsets: Int64s
    widest: Int32s
    spare: Int32s


class GroupedPlanner(Planner):
    """For "uniform" and "sorted", whose batches have rows that are alike in size."""

    spec: "BatchSpec"
    # How many of a batch's first rows make its width, and stay in it.
    _pinned = 1

    def __init__(self, spec: "BatchSpec", sizes: Array, world_size: int, ticks: Ticks) -> None:
        super().__init__(spec, sizes, world_size)
        self._widths, self._budget = ticks.values, ticks.within(spec.max_tokens)
        self._max_rows, self._shuffles = spec.batch_size or NO_LIMIT, spec.strategy == "uniform"
        # torch.compile makes a program for each shape, so a rounded width must always have the same number of rows.
        self._full = spec.max_tokens is not None and (spec.pad_to_multiple_of or 1) > 1
        if spec.max_tokens is None:
            self._offsets = self.cut_by_size(self._max_rows)
        else:
            if spec.too_long == "error":
                remedy = 'or pass too_long="drop" or "alone"'
                refuse_long_rows(sizes, self._over_budget(), spec.cost, "max_tokens", spec.max_tokens, remedy)
            offsets = self._cut_by_budget()
            self._offsets = offsets if spec.drop_last else self.evened_out(offsets)
        self.batches = (len(self._offsets) - 1) // world_size * world_size

    def _over_budget(self) -> Array:
        """A flag for each row, or none if no row can be."""
        may_be = int(self._widths.max(initial=0)) * math.prod(self._widths.shape[1:]) > self._budget
        return across(self._widths) > self._budget if may_be else np.zeros(0, bool)

    @abstractmethod
    def _cut_by_budget(self) -> Int64s:
        """Returns the batches' offsets, and notes the rows that are too long."""

    @abstractmethod
    def _grouping(self, epoch: int) -> Grouping: ...

    def _steps(self, batches: Int64s, costs: Array) -> Int64s:
        """The batches in an order in which neighbours cost about the same."""
        return batches

    def _without_spare(self, order: Int32s, epoch: int) -> tuple[Int32s, Int32s]:
        spare = plans.sample(len(order), int(len(order) - self._offsets[-1]), self.key(epoch, "rows"))
        return np.delete(order, spare) if len(spare) else order, order[spare]

    def _affordable_pools(self, order: Int32s, offsets: Int64s, widest: Int32s, key: int) -> Pools:
        """Pools batches that may trade rows, for a little more padding.

        All pools have one price, so the padding goes where lengths lie closest and buys the most. Rows of several
        parts get new mates from each epoch's tiles too, and so need no more than is given freely.
        """
        total, budget = float(np.sum(np.diff(offsets) * across(widest))), self._budget
        batches, price = Widths(widest), _HIGHEST_PRICE * total / max(len(widest), 1)
        pools = Pools(batches, offsets, budget, price, key)
        free = most = _FREELY * total
        if pools.added > free and widest.ndim == 1:
            most = _AT_MOST * total
            if budget == NO_LIMIT:
                real = (self._widths if len(order) == len(self._widths) else self._widths[order]).sum(dtype=np.int64)
                most = max(free, min(_OF_PADDING * (total - int(real)), most))
        while pools.added > (free if len(widest) > _ENOUGH_BATCHES * pools.groups else most):
            price *= min(0.9, most / pools.added) ** 1.5
            pools = Pools(batches, offsets, budget, price, key)
        return pools

    def plan(self, epoch: int) -> Plan:
        order, offsets, widest, spare = self._grouping(epoch)
        costs = np.diff(offsets) * across(widest)
        batches = self._steps(self.whole_steps(len(widest), epoch), costs)
        if self._shuffles:
            batches = self.shuffled_steps(batches, costs, epoch)
        if self._shuffles and self.spec.version > 1:
            pools = self._affordable_pools(order, offsets, widest, self.key(epoch, "pools"))
            pools.stir(order, self._pinned, self.key(epoch, "mates"))
        return gathered(order, offsets, batches, self.too_long_rows, spare)


class SortedPlanner(GroupedPlanner):
    """For rows of one part."""

    def _sorted(self) -> tuple[Int32s, Int64s, Int32s]:
        """Sorting anew each epoch costs about what keeping a copy would, without the memory."""
        # Rows that round to one width may meet at no cost.
        by_width = self._shuffles and self.spec.version > 1 and self.spec.pad_to_multiple_of
        lengths = self._widths if by_width or self.sizes.ndim > 1 or self.sizes.dtype.kind == "f" else self.sizes
        return sorted_within(lengths, self._widths, self._budget if self.spec.too_long == "drop" else None)

    def _cut_by_budget(self) -> Int64s:
        order, _, too_long = self._sorted()
        self.too_long_rows = too_long.copy()
        alike = _ALIKE_BATCHES if self._shuffles and self.spec.version > 1 and not self._full else 1
        return plans.cut_by_budget(self._widths, order, self._max_rows, self._budget, alike)

    def _grouping(self, epoch: int) -> Grouping:
        order, runs, _ = self._sorted()
        if self._shuffles:
            plans.shuffle_segments(order, runs, self.key(epoch, "ties"), in_place=True, quick=self.spec.version > 1)
        order, spare = self._without_spare(order, epoch)
        if self._shuffles and self.spec.version == 1:
            plans.blur_cuts(self._widths, order, self._offsets, self._budget, self.key(epoch, "cuts"))
        return Grouping(order, self._offsets, self._widths[order[self._offsets[:-1]]], spare)


class TiledPlanner(GroupedPlanner):
    """For rows of several parts. Epochs differ in where the tiles' edges fall."""

    def __init__(self, spec: "BatchSpec", sizes: Array, world_size: int, ticks: Ticks) -> None:
        # Strips are best cut across the part with the widest range. Rows taken at even steps tell which.
        leading = np.ptp(ticks.values[:: len(sizes) // _SAMPLED_ROWS + 1], axis=0).argmax() if len(sizes) else 0
        ticks = Ticks(np.roll(ticks.values, -leading, axis=1), ticks.per_token) if leading else ticks
        self._parts, self._first_part = Widths(ticks.values), np.ascontiguousarray(ticks.values[:, 0])
        self._tilings, self._alone = 1, self.too_long_rows
        self._first: Grouping | None = None
        super().__init__(spec, sizes, world_size, ticks)
        self._pinned = ticks.values.shape[1] if self._full else 0

    def _sorted(self, epoch: int) -> Int32s:
        order, runs = plans.sort_rows(self._first_part)
        if self._shuffles:
            plans.shuffle_segments(order, runs, self.key(epoch, "ties"), in_place=True, quick=True)
        too_long = np.concatenate([self._alone, self.too_long_rows])
        return np.append(self._alone, order[~np.isin(order, too_long, kind="table")]) if len(too_long) else order

    def _tiled(self, order: Int32s, tiling: int) -> Lineup:
        rows = Lineup(self._parts, order)
        rows.tile(len(self._alone), self._max_rows, self._budget, self.key(tiling, "tiles"))
        return rows

    def _tiled_and_cut(self, epoch: int, wanted: int | None = None) -> Grouping:
        order = self._sorted(epoch)
        rows = self._tiled(order, epoch % self._tilings)
        offsets = rows.cut(self._max_rows, self._budget, self._full)
        if wanted is not None:
            offsets = split_tail(offsets, wanted, self.world_size if self._tilings == 1 else wanted)
        return Grouping(order, offsets, rows.widest(offsets), np.zeros(0, np.int32))

    def _cut_by_budget(self) -> Int64s:
        """The cut with the most batches. The other tilings split a few to have as many, unless they must be full."""
        if self.spec.too_long == "alone":
            self._alone = np.flatnonzero(self._over_budget()).astype(np.int32)
        elif self.spec.too_long == "drop":
            self.too_long_rows = np.flatnonzero(self._over_budget()).astype(np.int32)
        if self._shuffles and not self._full:
            self._tilings = min(max(_TILED_ROWS // max(len(self.sizes), 1), 1), _MOST_TILINGS)
        self._first = self._tiled_and_cut(0)
        return max(
            [self._first.offsets, *(self._tiled_and_cut(tiling).offsets for tiling in range(1, self._tilings))], key=len
        )

    def _grouping(self, epoch: int) -> Grouping:
        if self.spec.max_tokens is None:
            order, spare = self._without_spare(self._sorted(epoch), epoch)
            return Grouping(
                order, self._offsets, self._tiled(order, epoch * self._shuffles).widest(self._offsets), spare
            )
        first, self._first = self._first, None  # It is changed by its use.
        if first is not None and epoch == 0 and len(first.offsets) == len(self._offsets):
            return first
        return self._tiled_and_cut(epoch, len(self._offsets) - 1)

    def _steps(self, batches: Int64s, costs: Array) -> Int64s:
        if self._shuffles and self.world_size == 1:
            return batches
        return batches[np.argsort(-costs[batches], kind="stable")]
