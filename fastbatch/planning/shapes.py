"""Batches of one shape, and the sizes to which images are scaled and cropped so that they share a few."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbatch._core.arguments import Array, Int32s, Int64s, one_of, optional_number, whole_number
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS, as_array
from fastbatch._core.plans import shuffle_segments, sort_rows
from fastbatch.common.log import log_line
from fastbatch.planning.cost import Boxed
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner, Spec, gathered
from fastbatch.planning.sizes import as_sizes

_LEAST_PERCENT = 85
# There are about two buckets for each cell of the grid that the area holds.
_MOST_CELLS = 1 << 22
_LISTED_BUCKETS = 100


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


def aspect_buckets(shapes: ArrayLike, area: int = 1024 * 1024, multiple: int = 64) -> Int64s:
    """For each (height, width), the one to resize that image to, for `ShapeSampler`.

    Of the sizes whose sides are multiples of `multiple` and that use 85 to 100% of `area`, it is the one that crops
    least when the image is scaled to cover it, and the largest on ties. It logs each bucket's images and their crop.

    >>> aspect_buckets([(480, 640), (500, 500)], area=512 * 512).tolist()
    [[448, 576], [512, 512]]
    """
    area, multiple = whole_number("area", area, most=MAX_LENGTH), whole_number("multiple", multiple, most=MAX_LENGTH)
    buckets, given = _buckets(area, multiple), as_shapes(shapes).astype(np.int64)
    if not len(given):
        return np.zeros((0, 2), np.int64)
    if given.shape[1] != 2 or not given.all():
        row = 0 if given.shape[1] != 2 else np.argmin(given.all(axis=1))
        raise ValueError(
            f"row {row} has the shape {tuple(given[row].tolist())}. Give each image's (height, width), above 0."
        )
    distinct, kinds, counts = np.unique(given[:, 0] << 32 | given[:, 1], return_inverse=True, return_counts=True)
    images = np.column_stack(np.divmod(distinct, 1 << 32))
    chosen = _nearest(images, buckets)
    stretch = _ratios(images) / _ratios(buckets[chosen])
    log_line(_summary(buckets, chosen, counts, 1 - np.minimum(stretch, 1 / stretch)))
    resized: Int64s = buckets[chosen[kinds]]
    return resized


def _ratios(shapes: Int64s) -> Array:
    return np.divide(shapes[:, 0], shapes[:, 1])


def _buckets(area: int, multiple: int) -> Int64s:
    """The largest of each aspect ratio, from the flattest to the tallest."""
    most, least = area // multiple**2, -(-area * _LEAST_PERCENT // (100 * multiple**2))
    if most > _MOST_CELLS:
        raise ValueError(
            f"area={area:,} may hold at most {_MOST_CELLS:,} squares of multiple={multiple}. Raise multiple."
        )
    if least > most:
        raise ValueError(
            f"No size whose sides are multiples of {multiple:,} uses {_LEAST_PERCENT} to 100% of area={area:,}. "
            "Give the area as height x width, such as 1024 * 1024, or lower multiple."
        )
    heights = np.arange(1, most + 1)
    widest = most // heights
    counts = widest - -(-least // heights) + 1
    narrower = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    cells = np.column_stack([heights.repeat(counts), widest.repeat(counts) - narrower])[::-1]
    largest: Int64s = cells[np.unique(_ratios(cells), return_index=True)[1]]
    return largest * multiple


def _nearest(images: Int64s, buckets: Int64s) -> Int64s:
    taller = np.minimum(_ratios(buckets).searchsorted(_ratios(images)), len(buckets) - 1)
    flatter = np.maximum(taller - 1, 0)
    # Both crop alike where the image's ratio is their geometric mean. Python's integers find such ties exactly.
    squares, both = images.astype(object) ** 2, buckets[flatter].astype(object) * buckets[taller]
    lean = squares[:, 0] * both[:, 1] - squares[:, 1] * both[:, 0]
    is_larger = buckets[taller].prod(axis=1) > buckets[flatter].prod(axis=1)
    return np.where((lean > 0) | ((lean == 0) & is_larger), taller, flatter)


def _summary(buckets: Int64s, chosen: Int64s, counts: Int64s, crops: Array) -> str:
    used, places = np.unique(chosen, return_inverse=True)
    images, cropped = np.bincount(places, counts).astype(np.int64), np.bincount(places, counts * crops)
    lines = [
        f"fastbatch: {images.sum():,} images in {len(used):,} buckets; "
        f"{cropped.sum() / images.sum():.1%} of an image is cropped on average, and {crops.max():.1%} at most",
        f"{'height':>8}{'width':>8}{'images':>12}{'cropped':>9}",
    ]
    listed = np.sort(np.argsort(-images, kind="stable")[:_LISTED_BUCKETS])
    for (height, width), count, crop in zip(buckets[used[listed]], images[listed], cropped[listed], strict=True):
        lines.append(f"{height:>8}{width:>8}{count:>12,}{crop / count:>9.1%}")
    if len(used) > len(listed):
        lines.append(
            f"and {images.sum() - images[listed].sum():,} images in {len(used) - len(listed):,} smaller buckets"
        )
    return "\n".join(lines)
