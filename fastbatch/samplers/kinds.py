"""The samplers. Each adds only its spec to `PlannedSampler`."""

from typing import Literal

from numpy.typing import ArrayLike

from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.packs import PackSpec
from fastbatch.planning.shapes import ShapeSpec
from fastbatch.samplers.base import PlannedSampler


class BatchSampler(PlannedSampler):
    """Batches of at most `batch_size` rows, or of at most `max_tokens` rows x padded width, or both.

    "uniform" puts rows of like length together, "random" shuffles, and "sorted" goes longest first.
    "split" keeps the rows that "random" has in each `micro_batches x world_size` batches, and
    regroups them by length. "unpadded" keeps them too, and deals them so that ranks have like numbers
    of real tokens, for a model under `unpad`.

    `lengths` may have the shape (rows, parts), as for inputs and labels; a batch's width is then the sum of its parts'.
    With `quadratic`, a part of n tokens costs n + n * n / quadratic, in budgets, cuts and between ranks.

    >>> list(BatchSampler([3, 9, 4, 8], batch_size=2, strategy="sorted"))
    [[1, 3], [2, 0]]
    """

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        strategy: Literal["random", "sorted", "uniform", "split", "unpadded"] = "uniform",
        micro_batches: int = 1,
        pad_to_multiple_of: int | None = None,
        too_long: Literal["error", "drop", "alone"] = "error",
        quadratic: float | None = None,
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        spec = BatchSpec(
            batch_size,
            max_tokens,
            strategy,
            micro_batches,
            pad_to_multiple_of,
            too_long,
            quadratic=quadratic,
            drop_last=drop_last,
            seed=seed,
        )
        super().__init__(spec.planner(lengths, world_size), rank)


class PackingSampler(PlannedSampler):
    """Batches of `batch_size` packs of at most `capacity` tokens, each as one list of rows, for `PackingCollator`."""

    def __init__(
        self,
        lengths: ArrayLike,
        capacity: int,
        batch_size: int = 1,
        *,
        too_long: Literal["error", "drop"] = "error",
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        spec = PackSpec(capacity, batch_size, too_long, drop_last=drop_last, seed=seed)
        super().__init__(spec.planner(lengths, world_size), rank)


class ShapeSampler(PlannedSampler):
    """Batches of one shape, such as (height, width), after rounding up the last two axes.

    >>> list(ShapeSampler([(2, 3), (5, 5), (2, 3)], batch_size=2, shuffle=False))
    [[1], [0, 2]]
    """

    def __init__(
        self,
        shapes: ArrayLike,
        batch_size: int,
        *,
        pad_to_multiple_of: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        spec = ShapeSpec(batch_size, pad_to_multiple_of, shuffle, drop_last=drop_last, seed=seed)
        super().__init__(spec.planner(shapes, world_size), rank)
