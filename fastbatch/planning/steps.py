"""Random steps, whose rows may then be regrouped among the step's batches."""

from typing import TYPE_CHECKING

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.parts import Widths
from fastbatch._core.plans import balance_steps
from fastbatch.planning.cost import NO_LIMIT, in_ticks
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner, every, padded_ticks, permutation

if TYPE_CHECKING:
    from fastbatch.planning.batches import BatchSpec

# The cut of a step keeps a table of rows x micro-batches entries.
MAX_SPLIT_CELLS = 1 << 26
# A step that is cut as far as it pays may get this many pieces more than it must.
_MOST_ADDED_PIECES = 7


class RandomPlanner(Planner):
    """For "random", and for "unpadded", which deals a step's rows so that ranks have like costs."""

    spec: "BatchSpec"

    def __init__(self, spec: "BatchSpec", sizes: Array, world_size: int) -> None:
        super().__init__(spec, sizes, world_size)
        self._offsets = self.cut_by_size(spec.batch_size or NO_LIMIT)
        self.batches = len(self._offsets) - 1

    def plan(self, epoch: int) -> Plan:
        order, kept = permutation(len(self.sizes), self.key(epoch, "rows")), self._offsets[-1]
        indices = order[:kept].astype(np.int64)
        return Plan(indices, self._regrouped(indices), order[kept:])

    def _regrouped(self, indices: Int64s) -> Int64s:
        """Moves rows within their steps, and returns the batches' offsets."""
        if self.spec.strategy == "unpadded" and self.spec.balanced and self.world_size > 1:
            costs = in_ticks(self.spec.cost.of_rows(self.sizes)).values
            balance_steps(costs, indices, self._offsets, self.spec.micro_batches * self.world_size)
        return self._offsets


class SplitPlanner(RandomPlanner):
    """With a `pass_cost`, an epoch has `batches` at least, and more in the steps where that pays."""

    def __init__(self, spec: "BatchSpec", sizes: Array, world_size: int) -> None:
        super().__init__(spec, sizes, world_size)
        steps, pieces = every(spec.micro_batches * world_size, self.batches), spec.pieces or spec.micro_batches
        self._step_offsets, self._ticks = self._offsets[steps], padded_ticks(spec, sizes)
        rows = np.diff(self._step_offsets)
        # For each step and rank: the batches that "random" has, and the fewest and most that they become.
        self.step_batches = np.diff(steps) // world_size
        self._fewest = np.minimum(-(-pieces * self.step_batches // spec.micro_batches), rows // world_size)
        if (rows * self._fewest).max(initial=0) > MAX_SPLIT_CELLS:
            raise ValueError(
                f"A step of {rows.max():,} rows is too large to cut into {pieces:,} micro-batches a rank: "
                f'the product may be at most {MAX_SPLIT_CELLS:,}. Lower micro_batches, or use strategy="uniform".'
            )
        self._most = self._fewest
        if spec.pass_cost is not None:
            self._most = np.minimum(
                self._fewest + _MOST_ADDED_PIECES, np.minimum(rows // world_size, MAX_SPLIT_CELLS // rows)
            )
        self.batches = int(self._fewest.sum()) * world_size

    def _regrouped(self, indices: Int64s) -> Int64s:
        pieces = self._fewest, self._most, self._ticks.within(self.spec.pass_cost or 0)
        widths, size = Widths(self._ticks.values), self.spec.batch_size or NO_LIMIT
        return widths.split_steps(indices, self._step_offsets, *pieces, self.world_size, size)

    def step_pieces(self, plan: Plan) -> Int64s:
        """The batches that a rank has in each step of one of this planner's plans."""
        return np.diff(plan.offsets.searchsorted(self._step_offsets)) // self.world_size
