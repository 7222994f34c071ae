"""Batches by size or token budget."""

from typing import Any

import numpy as np

from fastbatch._core.arguments import Int32s, Int64s, one_of, optional_number, whole_number
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS
from fastbatch._core.plans import (
    balance_steps,
    blur_cuts,
    cut_by_budget,
    gather_batches,
    sample,
    shuffle_segments,
    split_steps,
)
from fastbatch.planning.plan import Plan, padded_tokens
from fastbatch.planning.planner import (
    Planner,
    as_lengths,
    every,
    permutation,
    refuse_long_rows,
    rounded_up,
    rows_outside,
    sorted_within,
)

# The cut of a step keeps a table of rows x micro-batches entries.
MAX_SPLIT_CELLS = 1 << 26
_NO_LIMIT = 1 << 62


class BatchPlanner(Planner):
    """See `BatchSampler`. Under "split", a step's `micro_batches` random batches a rank become `pieces`."""

    # Under "unpadded". `attach` turns it off for a loss that depends on which rows meet; the steps stay the same.
    balances = True
    # Where rows were padded beforehand, and so are longer than the lengths that the plan goes by.
    stored_lengths: Int64s | None = None

    def __init__(
        self,
        lengths: Any,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        strategy: str = "uniform",
        micro_batches: int = 1,
        pieces: int | None = None,
        pad_to_multiple_of: int | None = None,
        too_long: str = "error",
        drop_last: bool = False,
        seed: int = 0,
        world_size: int = 1,
    ) -> None:
        options = {
            "batch_size": optional_number("batch_size", batch_size, most=_NO_LIMIT),
            "max_tokens": optional_number("max_tokens", max_tokens, most=_NO_LIMIT),
            "strategy": one_of("strategy", strategy, "random", "sorted", "uniform", "split", "unpadded"),
            "micro_batches": whole_number("micro_batches", micro_batches, most=MAX_ROWS),
            "pieces": optional_number("micro_batches", pieces, micro_batches, MAX_ROWS),
            "pad_to_multiple_of": optional_number("pad_to_multiple_of", pad_to_multiple_of, most=MAX_LENGTH),
            "too_long": one_of("too_long", too_long, "error", "drop", "alone"),
        }
        if batch_size is None and max_tokens is None:
            raise ValueError("Pass batch_size, max_tokens or both.")
        if max_tokens is not None and strategy not in ("uniform", "sorted"):
            raise ValueError(f'max_tokens needs strategy="uniform" or "sorted", not "{strategy}".')
        if micro_batches != 1 and strategy not in ("split", "unpadded"):
            raise ValueError(f'micro_batches needs strategy="split" or "unpadded", not "{strategy}".')
        super().__init__(as_lengths(lengths), options, drop_last, seed, world_size)
        self.strategy = strategy
        self.widths = rounded_up(self.sizes, options["pad_to_multiple_of"])
        self._max_rows: int = options["batch_size"] or _NO_LIMIT
        self._max_tokens: int | None = options["max_tokens"]
        self._offsets = self._cut_by_size() if self._max_tokens is None else self._cut_by_budget(self._max_tokens)
        self.batches = (len(self._offsets) - 1) // self.world_size * self.world_size
        if strategy == "split":
            self._prepare_steps(options["micro_batches"], options["pieces"] or options["micro_batches"])

    def _sorted(self) -> tuple[Int32s, Int64s, Int32s]:
        """Sorting anew each epoch costs about what keeping a copy would, without the memory."""
        return sorted_within(self.sizes, self.widths, self._max_tokens if self.options["too_long"] == "drop" else None)

    def _cut_by_size(self) -> Int64s:
        rows = len(self.sizes)
        if self.drop_last:
            rows -= rows % (self._max_rows * self.world_size)
        return self.evened_out(every(self._max_rows, rows))

    def _cut_by_budget(self, max_tokens: int) -> Int64s:
        if self.options["too_long"] == "error":
            refuse_long_rows(self.sizes, self.widths, "max_tokens", max_tokens, 'or pass too_long="drop" or "alone"')
        order, _, too_long = self._sorted()
        self.too_long_rows = too_long.copy()
        offsets = cut_by_budget(self.widths, order, self._max_rows, max_tokens)
        return offsets if self.drop_last else self.evened_out(offsets)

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
        if self.strategy in ("sorted", "uniform"):
            return self._plan_by_length(epoch)
        order = permutation(len(self.sizes), self.key(epoch, "rows"))
        kept = self._offsets[-1]
        indices, offsets = order[:kept].astype(np.int64), self._offsets
        if self.strategy == "split":
            offsets = split_steps(
                self.widths, indices, self._step_offsets, self.step_pieces, self.world_size, self._max_rows
            )
        elif self.strategy == "unpadded" and self.balances and self.world_size > 1:
            balance_steps(self.sizes, indices, offsets, self.options["micro_batches"] * self.world_size)
        return Plan(indices, offsets, order[kept:])

    def _plan_by_length(self, epoch: int) -> Plan:
        (order, runs, too_long), offsets = self._sorted(), self._offsets
        dropped: list[Any] = [too_long]
        if self.strategy == "uniform":
            shuffle_segments(order, runs, self.key(epoch, "ties"), in_place=True)
        if len(order) > offsets[-1]:
            spare = sample(len(order), int(len(order) - offsets[-1]), self.key(epoch, "rows"))
            dropped.append(order[spare])
            order = np.delete(order, spare)
        batches = self.whole_steps(len(offsets) - 1, epoch)
        if self.strategy == "uniform":
            blur_cuts(self.widths, order, offsets, self._max_tokens or _NO_LIMIT, self.key(epoch, "cuts"))
            batches = self.shuffled_steps(batches, np.diff(offsets) * self.widths[order[offsets[:-1]]], epoch)
        if len(batches) < len(offsets) - 1:
            dropped.append(rows_outside(order, offsets, batches))
        return Plan(*gather_batches(order, offsets, batches), np.concatenate(dropped))

    def tokens(self, plan: Plan) -> tuple[int, int]:
        return self.real_tokens(plan), int(padded_tokens(plan, self.widths).sum())
