"""What every planner shares: its options, equal steps on all ranks, and the order of steps."""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array, Int32s, Int64s, one_of, rank_among, round_up, seed_number
from fastbatch._core.plans import gather_batches, sample, shuffle_segments, sort_rows, stream_key
from fastbatch.planning.cost import Cost, across
from fastbatch.planning.plan import Plan

# Saved state names its version, and finishes its run under that one. Add one if the batches for a seed ever change.
PLAN_VERSIONS = 1, 2


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    """With the sizes, the ranks and the epoch, all that a plan depends on. Its fields are checked, plain values.

    A field that is added after a release must default to None, which is what a state that lacks it is taken to say.
    """

    drop_last: bool = False
    seed: int = 0
    version: int = PLAN_VERSIONS[-1]

    def __post_init__(self) -> None:
        vars(self).update(drop_last=bool(one_of("drop_last", self.drop_last, False, True)), seed=seed_number(self.seed))

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def planner(self, sizes: object, world_size: int = 1) -> "Planner": ...

    def to_json(self) -> dict[str, Any]:
        names = [field.name for field in fields(self) if field.compare and field.name != "version"]
        return {"plan_version": self.version, "options": {name: getattr(self, name) for name in names}}


class UnevenRanks(ValueError):
    """There are too few rows to give every rank as many batches."""


class Planner(ABC):
    """Makes each epoch's plan. `batches`, for all ranks together, is the same in every epoch."""

    batches: int
    # The rows that every epoch leaves out.
    too_long_rows: Int32s = np.zeros(0, np.int32)

    def __init__(self, spec: Spec, sizes: Array, world_size: int) -> None:
        self.spec, self.sizes, self.world_size = spec, sizes, rank_among(0, world_size)[1]

    @abstractmethod
    def plan(self, epoch: int) -> Plan: ...

    def computed(self, plan: Plan) -> float:
        """The cost of a plan's batches, padding included."""
        total: float = self.spec.cost.of_batches(self.sizes[plan.indices], plan.offsets).sum().item()
        return total

    def key(self, epoch: int, purpose: str) -> int:
        return stream_key(self.spec.seed, epoch, purpose)

    def cut_by_size(self, batch_size: int) -> Int64s:
        spare = len(self.sizes) % (batch_size * self.world_size) if self.spec.drop_last else 0
        return self.evened_out(every(batch_size, len(self.sizes) - spare))

    def evened_out(self, offsets: Int64s) -> Int64s:
        """Splits the last batches until every rank has as many."""
        batches = len(offsets) - 1
        wanted = round_up(batches, self.world_size)
        if wanted > offsets[-1]:
            raise UnevenRanks(
                f"{offsets[-1]:,} rows in {batches:,} batches cannot give {self.world_size} ranks equally many "
                "batches without repeating a row. Pass drop_last=True (dataloader_drop_last in Trainer), "
                "or use larger batches or fewer ranks."
            )
        return split_tail(offsets, wanted, self.world_size)

    def whole_steps(self, batches: int, epoch: int) -> Int64s:
        """Which of the batches to keep, in order, so that they fill their steps."""
        spare = sample(batches, batches % self.world_size, self.key(epoch, "spare"))
        kept = np.arange(batches, dtype=np.int64)
        return np.delete(kept, spare) if len(spare) else kept

    def shuffled_steps(self, batches: Int64s, costs: Array, epoch: int) -> Int64s:
        """Neighbouring batches share a step. The costliest step is first, so a lack of memory shows at once."""
        steps = batches.reshape(-1, self.world_size)
        order = permutation(len(steps), self.key(epoch, "steps"))
        if len(order):
            first = costs[batches].reshape(steps.shape).max(axis=1)[order].argmax()
            order[[0, first]] = order[[first, 0]]
        return steps[order].ravel()


def refuse_long_rows(sizes: Array, too_long: Array, cost: Cost, name: str, limit: int, remedy: str) -> None:
    if not len(rows := np.flatnonzero(too_long)):
        return
    size = sizes[rows[:1]]
    tokens, counted = across(size)[0], cost.of_rows(size)[0]
    parts = f" in {size.shape[1]} parts" if size.ndim > 1 else ""
    because = "with attention" if cost.quadratic else "when padded"
    more = f" ({math.ceil(counted):,} {because})" if counted != tokens else ""
    raise ValueError(
        f"row {rows[0]} has {tokens:,} tokens{parts}{more}, more than {name}={limit:,} "
        f"({len(rows):,} {'row does' if len(rows) == 1 else 'rows do'}). Raise {name}, {remedy}."
    )


def sorted_within(lengths: Int32s, widths: Int32s, limit: int | None) -> tuple[Int32s, Int64s, Int32s]:
    """The sorted rows no wider than the limit, the offsets of their runs of equal length, and the other rows."""
    order, runs = sort_rows(lengths)
    skipped = 0 if limit is None else np.count_nonzero(widths[order[runs[:-1]]] > limit)
    return order[runs[skipped] :], runs[skipped:] - runs[skipped], order[: runs[skipped]]


def gathered(order: Int32s, offsets: Int64s, batches: Int64s, *dropped: Array) -> Plan:
    """Makes a plan of the chosen batches, in that order. The rows of the others are dropped too."""
    if len(batches) < len(offsets) - 1:
        is_left_out = np.ones(len(offsets) - 1, bool)
        is_left_out[batches] = False
        dropped += (gather_batches(order, offsets, np.flatnonzero(is_left_out))[0],)
    return Plan(*gather_batches(order, offsets, batches), np.concatenate(dropped) if dropped else ())


def permutation(size: int, key: int) -> Int32s:
    return shuffle_segments(None, np.array([0, size], np.int64), key)


def every(size: int, total: int) -> Int64s:
    """The offsets of batches of `size`, the last of which may be short."""
    return np.append(np.arange(0, total, size, dtype=np.int64), total)


def split_tail(offsets: Int64s, wanted: int, world_size: int) -> Int64s:
    """Splits batches, in as few of the last steps as possible, until there are `wanted`."""
    batches = len(offsets) - 1
    extra = wanted - batches
    if not extra:
        return offsets
    # From the start of step s on, there must be a row for each batch that is wanted there.
    step_starts = np.arange(0, batches, world_size)
    first = step_starts[offsets[-1] - offsets[step_starts] >= wanted - step_starts][-1]
    sizes = np.diff(offsets[first:])
    largest = [(-float(sizes[i]), int(first + i), 1) for i in np.argsort(-sizes, kind="stable")[:extra]]
    for _ in range(extra):
        _, batch, parts = largest[0]
        heapq.heapreplace(largest, (-sizes[batch - first] / (parts + 1), batch, parts + 1))
    cuts = [offsets[batch] + sizes[batch - first] * np.arange(1, parts) // parts for _, batch, parts in largest]
    return np.sort(np.concatenate([offsets, *cuts]))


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
