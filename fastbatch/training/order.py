"""Running rows in order of length, on any number of ranks, and putting their results in the dataset's order."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from fastbatch._core.plans import stream_key
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import every
from fastbatch.table.row_source import RowSource
from fastbatch.training.loading import Draw
from fastbatch.training.measuring import Measurer
from fastbatch.training.ranks import Gather, uneven_parts


class SortedDraws:
    """One rank's batches, by size if there is a `measurer` and it finds any, and else in order.

    `rows[step, rank]` is 0 where a rank runs filler, whose results are discarded.
    """

    def __init__(
        self, source: RowSource, measurer: Measurer | None, batch_size: int, rank: int, world_size: int
    ) -> None:
        self.plan, self._rank = Plan(np.arange(len(source)), every(batch_size, len(source))), rank
        if measurer is not None:
            # The order is only for speed, and the collator says what is wrong with a row.
            with suppress(ValueError):
                sizes = measurer.sizes(source).for_planning()
                self.plan = BatchSpec(batch_size, strategy="sorted").planner(sizes).plan(0)
        self.rows = np.pad(np.diff(self.plan.offsets), (0, -len(self.plan) % world_size)).reshape(-1, world_size)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Draw]:
        for batch in range(self._rank, self.rows.size, self.rows.shape[1]):
            rows = self.plan[batch] if batch < len(self.plan) else self.plan.indices[-1:]
            yield Draw([rows.tolist()], stream_key("eval", batch))

    def gathered(self, step: int, results: object, gather: Gather) -> Any:
        """The tensors that all ranks have for one step, without the filler's."""
        rows = self.rows[step].tolist()

        def from_all_ranks(mine: object) -> object:
            if len(rows) == 1 or not isinstance(mine, torch.Tensor):
                return mine
            if not mine.ndim:
                return gather(mine)
            # Usually one entry a row, but a model may give any number.
            return torch.cat([part for part, count in zip(uneven_parts(mine, gather), rows, strict=True) if count])

        return _mapped(results, from_all_ranks)

    def in_order(self, results: object, several_a_row: bool = False) -> Any:
        """For the arrays of all steps, joined. One of another length is not by row, and is left as it is."""
        rows, places = len(self.plan.indices), self.plan.indices.argsort()

        def reordered(array: object) -> object:
            if not isinstance(array, np.ndarray) or not array.ndim or not array.size:
                return array
            by_row = len(array) % rows == 0 if several_a_row else len(array) == rows
            return array.reshape(rows, -1)[places].reshape(array.shape) if by_row else array

        return _mapped(results, reordered)


def _mapped(results: object, change: Callable[[object], object]) -> object:
    if isinstance(results, Mapping):
        return {name: _mapped(value, change) for name, value in results.items()}
    if isinstance(results, (list, tuple)):
        return type(results)(_mapped(value, change) for value in results)
    return change(results)
