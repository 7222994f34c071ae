"""The samplers. Each adds only its planner to `PlannedSampler`."""

from typing import Any, Literal

from fastbatch.planning.batches import BatchPlanner
from fastbatch.planning.packs import PackPlanner
from fastbatch.planning.shapes import ShapePlanner
from fastbatch.samplers.base import PlannedSampler


class BatchSampler(PlannedSampler):
    """Batches of at most `batch_size` rows, or of at most `max_tokens` rows x padded width, or both.

    "uniform" puts rows of like length together, "random" shuffles, and "sorted" goes longest first.
    "split" keeps the rows that "random" has in each `micro_batches x world_size` batches, and
    regroups them by length. "unpadded" keeps them too, and deals them so that ranks have like numbers
    of real tokens, for a model under `unpad`.

    >>> list(BatchSampler([3, 9, 4, 8], batch_size=2, strategy="sorted"))
    [[1, 3], [2, 0]]
    """

    def __init__(
        self,
        lengths: Any,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        strategy: Literal["random", "sorted", "uniform", "split", "unpadded"] = "uniform",
        micro_batches: int = 1,
        pad_to_multiple_of: int | None = None,
        too_long: Literal["error", "drop", "alone"] = "error",
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        planner = BatchPlanner(
            lengths,
            batch_size,
            max_tokens=max_tokens,
            strategy=strategy,
            micro_batches=micro_batches,
            pad_to_multiple_of=pad_to_multiple_of,
            too_long=too_long,
            drop_last=drop_last,
            seed=seed,
            world_size=world_size,
        )
        super().__init__(planner, rank)


class PackingSampler(PlannedSampler):
    """Batches of `batch_size` packs of at most `capacity` tokens, each as one list of rows, for `PackingCollator`."""

    def __init__(
        self,
        lengths: Any,
        capacity: int,
        batch_size: int = 1,
        *,
        too_long: Literal["error", "drop"] = "error",
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        planner = PackPlanner(
            lengths, capacity, batch_size, too_long=too_long, drop_last=drop_last, seed=seed, world_size=world_size
        )
        super().__init__(planner, rank)


class ShapeSampler(PlannedSampler):
    """Batches of one shape, such as (height, width), after rounding up the last two axes.

    >>> list(ShapeSampler([(2, 3), (5, 5), (2, 3)], batch_size=2, shuffle=False))
    [[1], [0, 2]]
    """

    def __init__(
        self,
        shapes: Any,
        batch_size: int,
        *,
        pad_to_multiple_of: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        planner = ShapePlanner(
            shapes,
            batch_size,
            pad_to_multiple_of=pad_to_multiple_of,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=seed,
            world_size=world_size,
        )
        super().__init__(planner, rank)
