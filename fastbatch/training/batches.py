"""One rank's planned batches. `Loader` and `attach` both load through these."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat

import numpy as np

from fastbatch._core.plans import stream_key
from fastbatch.planning.batches import SplitPlanner
from fastbatch.planning.planner import Planner
from fastbatch.samplers.base import PlanCursor, PlannedSampler, planner_of
from fastbatch.training.collation import BatchIndices


class PlannedBatches:
    """The sampler's batches from where it stands, each with the key of its masks.

    A loop that counts `accumulated` batches to a step gets that many, however a split step is cut: each then holds
    several micro-batches, or with `joins` their rows as one batch.
    """

    def __init__(self, sampler: PlannedSampler, rank: int, accumulated: int | None = None, joins: bool = False) -> None:
        self.sampler, self._rank, self._joins = sampler, rank, joins
        # For each step of a split plan, the batches that the loop counts.
        self._batches_per_step = np.ones(0, np.int64)
        if accumulated is not None and isinstance(planner := self.planner, SplitPlanner):
            if (micro_batches := planner.spec.micro_batches) % accumulated:
                raise ValueError(
                    f"The sampler's micro_batches={micro_batches} is no multiple of gradient_accumulation_steps="
                    f'{accumulated}, so its steps are not the trainer\'s. Use attach(trainer, strategy="split").'
                )
            self._batches_per_step = -(-accumulated * planner.step_batches // micro_batches)

    @property
    def planner(self) -> Planner:
        return planner_of(self.sampler)

    def plan_by(self, planner: Planner) -> None:
        """A later planner must have the steps of the first."""
        self.sampler = PlannedSampler(planner, self._rank)

    def ranks_have_equal_rows(self) -> bool:
        rows = np.diff(self.sampler.plan(0).offsets).reshape(-1, self.planner.world_size)
        is_by_chance = isinstance(self.planner, SplitPlanner) or getattr(self.planner.spec, "max_tokens", None)
        return not is_by_chance and bool((rows == rows[:, :1]).all())

    def __len__(self) -> int:
        return int(self._batches_per_step.sum()) or len(self.sampler)

    def __iter__(self) -> Iterator[BatchIndices]:
        cursor = PlanCursor(self.sampler)
        start = cursor.start()
        key = stream_key(self.planner.spec.seed, start.epoch, self._rank)
        for number, count in enumerate(self._micro_batches_of_each(start.epoch), start.consumed):
            if not (parts := list(islice(cursor, count))):
                return
            yield BatchIndices([list(chain(*parts))] if self._joins else parts, stream_key(key, number))

    def _micro_batches_of_each(self, epoch: int) -> Iterable[int]:
        batches = self._batches_per_step
        if not len(batches) or not isinstance(planner := self.planner, SplitPlanner):
            return repeat(1)
        pieces = planner.step_pieces(self.sampler.plan(epoch))
        place = np.arange(batches.sum()) - np.repeat(batches.cumsum() - batches, batches)
        return map(int, (np.repeat(pieces, batches) + place) // np.repeat(batches, batches))
