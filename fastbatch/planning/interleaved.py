"""Several datasets end to end, where a batch must come from one of them."""

from collections.abc import Sequence

import numpy as np

from fastbatch.planning.cost import across
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner, Spec, gathered, permutation


class InterleavedPlanner(Planner):
    """Shuffles the planners' steps, so that all ranks are in one dataset at a time, and run the same loss."""

    def __init__(self, spec: Spec, planners: Sequence[Planner]) -> None:
        super().__init__(spec, np.concatenate([across(planner.sizes) for planner in planners]), planners[0].world_size)
        self.planners, self._starts = planners, np.cumsum([0, *(len(planner.sizes) for planner in planners)])[:-1]
        self.batches = sum(planner.batches for planner in planners)
        too_long = [planner.too_long_rows + start for planner, start in zip(planners, self._starts, strict=True)]
        self.too_long_rows = np.concatenate(too_long).astype(np.int32)

    def plan(self, epoch: int) -> Plan:
        plans = [(planner.plan(epoch), start) for planner, start in zip(self.planners, self._starts, strict=True)]
        order = np.concatenate([plan.indices + start for plan, start in plans]).astype(np.int32)
        offsets = np.append(0, np.concatenate([np.diff(plan.offsets) for plan, _ in plans]).cumsum())
        steps = permutation(self.batches // self.world_size, self.key(epoch, "sources")).astype(np.int64)
        batches = (steps[:, None] * self.world_size + np.arange(self.world_size)).ravel()
        return gathered(order, offsets, batches, *(plan.dropped + start for plan, start in plans))
