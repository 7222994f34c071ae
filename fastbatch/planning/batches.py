"""Batches by size or token budget."""

from dataclasses import dataclass, field

import numpy as np

from fastbatch._core import plans
from fastbatch._core.arguments import Array, Int32s, Int64s, one_of, optional_number, whole_number
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS
from fastbatch.planning.cost import Cost, Padded, Summed, padded
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import (
    Planner,
    as_lengths,
    every,
    permutation,
    refuse_long_rows,
    rows_outside,
    sorted_within,
)
from fastbatch.planning.spec import Spec

# The cut of a step keeps a table of rows x micro-batches entries.
MAX_SPLIT_CELLS = 1 << 26
USUAL_PIECES = 4
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class BatchSpec(Spec):
    """See `BatchSampler`."""

    batch_size: int | None = None
    max_tokens: int | None = None
    strategy: str = "uniform"
    micro_batches: int = 1
    pad_to_multiple_of: int | None = None
    too_long: str = "error"
    # Under "split", what a step's `micro_batches` random batches a rank become.
    pieces: int | None = None
    # Under "unpadded", off for a loss that depends on which rows meet. Steps stay the same, so no state names it.
    balanced: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        vars(self).update(
            batch_size=optional_number("batch_size", self.batch_size, most=_NO_LIMIT),
            max_tokens=optional_number("max_tokens", self.max_tokens, most=_NO_LIMIT),
            strategy=one_of("strategy", self.strategy, "random", "sorted", "uniform", "split", "unpadded"),
            micro_batches=whole_number("micro_batches", self.micro_batches, most=MAX_ROWS),
            pieces=optional_number("micro_batches", self.pieces, self.micro_batches, MAX_ROWS),
            pad_to_multiple_of=optional_number("pad_to_multiple_of", self.pad_to_multiple_of, most=MAX_LENGTH),
            too_long=one_of("too_long", self.too_long, "error", "drop", "alone"),
        )
        if self.batch_size is None and self.max_tokens is None:
            raise ValueError("Pass batch_size, max_tokens or both.")
        if self.max_tokens is not None and self.strategy not in ("uniform", "sorted"):
            raise ValueError(f'max_tokens needs strategy="uniform" or "sorted", not "{self.strategy}".')
        if self.micro_batches != 1 and self.strategy not in ("split", "unpadded"):
            raise ValueError(f'micro_batches needs strategy="split" or "unpadded", not "{self.strategy}".')
        super().__post_init__()

    @property
    def cost(self) -> Cost:
        return Summed() if self.strategy == "unpadded" else Padded(self.pad_to_multiple_of)

    def planner(self, sizes: object, world_size: int = 1) -> "BatchPlanner":
        return BatchPlanner(self, as_lengths(sizes), world_size)


class BatchPlanner(Planner):
    spec: BatchSpec

    def __init__(self, spec: BatchSpec, sizes: Int32s, world_size: int) -> None:
        super().__init__(spec, sizes, world_size)
        self._widths: Int32s = spec.cost.of_rows(sizes)
        self._max_rows = spec.batch_size or _NO_LIMIT
        self._offsets = self._cut_by_size() if spec.max_tokens is None else self._cut_by_budget(spec.max_tokens)
        self.batches = (len(self._offsets) - 1) // self.world_size * self.world_size
        if spec.strategy == "split":
            self._prepare_steps(spec.micro_batches, spec.pieces or spec.micro_batches)

    def _sorted(self) -> tuple[Int32s, Int64s, Int32s]:
        """Sorting anew each epoch costs about what keeping a copy would, without the memory."""
        return sorted_within(self.sizes, self._widths, self.spec.max_tokens if self.spec.too_long == "drop" else None)

    def _cut_by_size(self) -> Int64s:
        spare = len(self.sizes) % (self._max_rows * self.world_size) if self.spec.drop_last else 0
        return self.evened_out(every(self._max_rows, len(self.sizes) - spare))

    def _cut_by_budget(self, max_tokens: int) -> Int64s:
        if self.spec.too_long == "error":
            refuse_long_rows(self.sizes, self._widths, "max_tokens", max_tokens, 'or pass too_long="drop" or "alone"')
        order, _, too_long = self._sorted()
        self.too_long_rows = too_long.copy()
        offsets = plans.cut_by_budget(self._widths, order, self._max_rows, max_tokens)
        return offsets if self.spec.drop_last else self.evened_out(offsets)

    def _prepare_steps(self, micro_batches: int, pieces: int) -> None:
        steps = every(micro_batches * self.world_size, self.batches)
        self._step_offsets = self._offsets[steps]
        step_rows = np.diff(self._step_offsets)
        # For each step and rank: the batches that "random" has, and those that they become.
        self.step_batches = np.diff(steps) // self.world_size
        self.step_pieces = np.minimum(-(-pieces * self.step_batches // micro_batches), step_rows // self.world_size)
        self.batches = int(self.step_pieces.sum()) * self.world_size
        if (step_rows * self.step_pieces).max(initial=0) > MAX_SPLIT_CELLS:
            raise ValueError(
                f"A step of {step_rows.max():,} rows is too large to cut into {pieces:,} micro-batches a rank: "
                f'the product may be at most {MAX_SPLIT_CELLS:,}. Lower micro_batches, or use strategy="uniform".'
            )

    def plan(self, epoch: int) -> Plan:
        if self.spec.strategy in ("sorted", "uniform"):
            return self._plan_by_length(epoch)
        order = permutation(len(self.sizes), self.key(epoch, "rows"))
        kept = self._offsets[-1]
        indices, offsets = order[:kept].astype(np.int64), self._offsets
        if self.spec.strategy == "split":
            steps = self._step_offsets, self.step_pieces
            offsets = plans.split_steps(self._widths, indices, *steps, self.world_size, self._max_rows)
        elif self.spec.strategy == "unpadded" and self.spec.balanced and self.world_size > 1:
            plans.balance_steps(self._widths, indices, offsets, self.spec.micro_batches * self.world_size)
        return Plan(indices, offsets, order[kept:])

    def _plan_by_length(self, epoch: int) -> Plan:
        (order, runs, too_long), offsets = self._sorted(), self._offsets
        dropped: list[Array] = [too_long]
        if self.spec.strategy == "uniform":
            plans.shuffle_segments(order, runs, self.key(epoch, "ties"), in_place=True)
        if len(order) > offsets[-1]:
            spare = plans.sample(len(order), int(len(order) - offsets[-1]), self.key(epoch, "rows"))
            dropped.append(order[spare])
            order = np.delete(order, spare)
        batches = self.whole_steps(len(offsets) - 1, epoch)
        if self.spec.strategy == "uniform":
            plans.blur_cuts(self._widths, order, offsets, self.spec.max_tokens or _NO_LIMIT, self.key(epoch, "cuts"))
            batches = self.shuffled_steps(batches, padded(np.diff(offsets), self._widths[order[offsets[:-1]]]), epoch)
        if len(batches) < len(offsets) - 1:
            dropped.append(rows_outside(order, offsets, batches))
        return Plan(*plans.gather_batches(order, offsets, batches), np.concatenate(dropped))
