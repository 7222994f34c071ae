"""The sizes to which images are scaled and cropped, so that they share a few shapes."""

import numpy as np
from numpy.typing import ArrayLike

from fastbatch._core.arguments import Array, Int64s, whole_number
from fastbatch._core.buffers import MAX_LENGTH
from fastbatch.common.log import log_line
from fastbatch.planning.shapes import as_shapes

_LEAST_PERCENT = 85
# There are about two buckets for each cell of the grid that the area holds.
_MOST_CELLS = 1 << 22
_LISTED_BUCKETS = 100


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
