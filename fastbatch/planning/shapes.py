"""Batches of one shape."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbatch._core.arguments import Int32s, one_of, optional_number, whole_number
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS, as_array
from fastbatch._core.plans import shuffle_segments, sort_rows
from fastbatch.planning.cost import Boxed
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner, Spec, gathered
from fastbatch.planning.sizes import as_sizes


@dataclass(frozen=True)
class ShapeSpec(Spec):
    """See `ShapeSampler`."""

    batch_size: int
    pad_to_multiple_of: int | None = None
    shuffle: bool = True

    def __post_init__(self) -> None:
        vars(self).update(
            batch_size=whole_number("batch_size", self.batch_size, most=MAX_ROWS),
            pad_to_multiple_of=optional_number("pad_to_multiple_of", self.pad_to_multiple_of, most=MAX_LENGTH),
            shuffle=bool(one_of("shuffle", self.shuffle, True, False)),
        )
        super().__post_init__()

    @property
    def cost(self) -> Boxed:
        return Boxed(self.pad_to_multiple_of)

    def planner(self, sizes: object, world_size: int = 1) -> "ShapePlanner":
        return ShapePlanner(self, as_shapes(sizes), world_size)


class ShapePlanner(Planner):
    spec: ShapeSpec

    def __init__(self, spec: ShapeSpec, sizes: Int32s, world_size: int) -> None:
        super().__init__(spec, sizes, world_size)
        boxes = spec.cost.widths(sizes)
        # Stable sorts, from the last axis to the first, bring equal shapes together.
        order = np.arange(len(boxes), dtype=np.int32)
        for axis in reversed(range(boxes.shape[1])):
            order = order[sort_rows(boxes[order, axis])[0]]
        starts = np.flatnonzero(np.diff(boxes[order], axis=0, prepend=-1).any(axis=1))
        self._order, self._buckets = order, np.append(starts, len(order))
        place_in_bucket = np.arange(len(order)) - np.repeat(starts, np.diff(self._buckets))
        self._offsets = np.append(np.flatnonzero(place_in_bucket % spec.batch_size == 0), len(order))
        if not spec.drop_last:
            self._offsets = self.evened_out(self._offsets)

        rows = np.diff(self._offsets)
        self._costs = rows * spec.cost.of_rows(sizes[order[self._offsets[:-1]]])
        by_cost = np.argsort(-self._costs, kind="stable")
        self._kept = by_cost[rows[by_cost] == spec.batch_size] if spec.drop_last else by_cost
        self.batches = len(self._kept) // self.world_size * self.world_size

    def plan(self, epoch: int) -> Plan:
        epoch = epoch if self.spec.shuffle else 0
        order, batches = self._order, self._kept[self.whole_steps(len(self._kept), epoch)]
        if self.spec.shuffle:
            order = shuffle_segments(order, self._buckets, self.key(epoch, "ties"))
            batches = self.shuffled_steps(batches, self._costs, epoch)
        return gathered(order, self._offsets, batches)


def as_shapes(shapes: Any) -> Int32s:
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
    checked = [as_sizes(sizes, "size") for sizes in axes or [[]]]
    for sizes in checked:
        if sizes.ndim > 1 or sizes.dtype.kind == "f":
            row = int(np.argmax(sizes % 1 != 0)) if sizes.ndim == 1 else 0
            raise ValueError(f"row {row} has the size {sizes[row]}, which is not an integer. Pass whole numbers.")
    return np.stack(checked, axis=1)
