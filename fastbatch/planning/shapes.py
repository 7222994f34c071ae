"""Batches of one shape."""

from typing import Any

import numpy as np

from fastbatch._core.arguments import Int32s, one_of, optional_number, whole_number
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS, as_array
from fastbatch._core.plans import gather_batches, shuffle_segments, sort_rows
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner, as_lengths, rounded_up, rows_outside


class ShapePlanner(Planner):
    """See `ShapeSampler`."""

    def __init__(
        self,
        shapes: Any,
        batch_size: int,
        *,
        pad_to_multiple_of: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        world_size: int = 1,
    ) -> None:
        batch_size = whole_number("batch_size", batch_size, most=MAX_ROWS)
        multiple = optional_number("pad_to_multiple_of", pad_to_multiple_of, most=MAX_LENGTH)
        self._shuffle = bool(one_of("shuffle", shuffle, True, False))
        options = {"batch_size": batch_size, "pad_to_multiple_of": multiple, "shuffle": self._shuffle}
        super().__init__(_as_shapes(shapes), options, drop_last, seed, world_size)
        padded = self.sizes.copy()
        padded[:, -2:] = rounded_up(padded[:, -2:], multiple)  # As in Collator, channels are not rounded.
        self._areas = padded.prod(axis=1, dtype=np.float64)

        # Stable sorts, from the last axis to the first, bring equal shapes together.
        order = np.arange(len(padded), dtype=np.int32)
        for axis in reversed(range(padded.shape[1])):
            order = order[sort_rows(padded[order, axis])[0]]
        starts = np.flatnonzero(np.diff(padded[order], axis=0, prepend=-1).any(axis=1))
        self._order, self._buckets = order, np.append(starts, len(order))
        place_in_bucket = np.arange(len(order)) - np.repeat(starts, np.diff(self._buckets))
        self._offsets = np.append(np.flatnonzero(place_in_bucket % batch_size == 0), len(order))
        if not self.drop_last:
            self._offsets = self.evened_out(self._offsets)

        rows = np.diff(self._offsets)
        self._costs = self._areas[order[self._offsets[:-1]]] * rows
        by_cost = np.argsort(-self._costs, kind="stable")
        self._kept = by_cost[rows[by_cost] == batch_size] if self.drop_last else by_cost
        self.batches = len(self._kept) // self.world_size * self.world_size

    def plan(self, epoch: int) -> Plan:
        epoch = epoch if self._shuffle else 0
        order, batches = self._order, self._kept[self.whole_steps(len(self._kept), epoch)]
        if self._shuffle:
            order = shuffle_segments(order, self._buckets, self.key(epoch, "ties"))
            batches = self.shuffled_steps(batches, self._costs, epoch)
        return Plan(*gather_batches(order, self._offsets, batches), rows_outside(order, self._offsets, batches))

    def tokens(self, plan: Plan) -> tuple[int, int]:
        return int(self.sizes[plan.indices].prod(axis=1, dtype=np.float64).sum()), int(self._areas[plan.indices].sum())


def _as_shapes(shapes: Any) -> Int32s:
    if hasattr(shapes, "ndim") and shapes.ndim == 2:
        axes = list(as_array(shapes).T)
    else:
        shapes = list(shapes)
        for row, shape in enumerate(shapes):
            if not hasattr(shape, "__len__") or not 0 < len(shape) == len(shapes[0]):
                raise ValueError(
                    f"row {row} has the shape {repr(shape)[:40]}. "
                    "Give each row a shape with the same number of axes, such as (height, width)."
                )
        axes = list(zip(*shapes, strict=True))
    return np.stack([as_lengths(sizes, "size") for sizes in axes or [[]]], axis=1)
