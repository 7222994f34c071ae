"""Inference in order of length, on any number of ranks. `apply` and Trainer's evaluation both run through this."""

from collections.abc import Iterator

import numpy as np
import torch

from fastbatch._core.arguments import Array
from fastbatch._core.plans import stream_key
from fastbatch.common.nested import Nested, mapped
from fastbatch.planning.plan import Plan
from fastbatch.training.collation import BatchIndices
from fastbatch.training.ranks import Gather, uneven_parts


class SortedBatches:
    """One rank's share of a plan that has each row once.

    A sharded model needs as many calls on every rank, so one that has no batch left runs a row again, as filler.
    `rows[step, rank]` is 0 there.
    """

    def __init__(self, plan: Plan, rank: int, world_size: int) -> None:
        self.plan, self._rank = plan, rank
        self.rows = np.pad(np.diff(plan.offsets), (0, -len(plan) % world_size)).reshape(-1, world_size)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[BatchIndices]:
        for batch in range(self._rank, self.rows.size, self.rows.shape[1]):
            rows = self.plan[batch] if batch < len(self.plan) else self.plan.indices[-1:]
            yield BatchIndices([rows.tolist()], stream_key("eval", batch))

    def gathered(self, step: int, results: Nested, gather: Gather) -> Nested:
        """The tensors that all ranks have for one step, without the filler's."""
        rows = self.rows[step].tolist()

        def from_all_ranks(mine: torch.Tensor) -> torch.Tensor:
            if not mine.ndim:
                return gather(mine)
            # Usually one entry a row, but a model may give any number.
            return torch.cat([part for part, count in zip(uneven_parts(mine, gather), rows, strict=True) if count])

        return results if len(rows) == 1 else mapped(results, from_all_ranks)

    def in_order(self, results: Nested, several_a_row: bool = False) -> Nested:
        """The arrays of all steps, joined, in the dataset's order. One of another length is left as it is."""
        rows, places = len(self.plan.indices), self.plan.indices.argsort()

        def reordered(array: Array) -> Array:
            if not array.ndim or not array.size:
                return array
            by_row = len(array) % rows == 0 if several_a_row else len(array) == rows
            return array.reshape(rows, -1)[places].reshape(array.shape) if by_row else array

        return mapped(results, reordered, np.ndarray)
