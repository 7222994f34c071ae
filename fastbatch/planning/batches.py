"""Batches by size or token budget, and the planners of random steps, whose rows may be regrouped within a step."""

from dataclasses import dataclass, field

import numpy as np

from fastbatch._core.arguments import Array, Int64s, one_of, optional_number, real_number, token_limit, whole_number
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS
from fastbatch._core.parts import MAX_PARTS, Widths
from fastbatch._core.plans import balance_steps
from fastbatch.planning.cost import NO_LIMIT, Cost, Padded, Ticks, in_ticks
from fastbatch.planning.grouped import SortedPlanner, TiledPlanner
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner, Spec, every, permutation
from fastbatch.planning.sizes import as_sizes

USUAL_PIECES = 4
# The cut of a step keeps a table of rows x micro-batches entries.
MAX_SPLIT_CELLS = 1 << 26
# A step that is cut as far as it pays may get this many pieces more than it must.
_MOST_ADDED_PIECES = 7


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
    quadratic: float | None = None
    # The last two leave each step its rows, so no state names them.
    # Under "unpadded", off for a loss that depends on which rows meet.
    balanced: bool = field(default=True, compare=False)
    # Under "split", a step gets further pieces while each saves more than this many tokens.
    pass_cost: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        vars(self).update(
            batch_size=optional_number("batch_size", self.batch_size, most=NO_LIMIT),
            max_tokens=None if self.max_tokens is None else token_limit("max_tokens", self.max_tokens, NO_LIMIT),
            strategy=one_of("strategy", self.strategy, "random", "sorted", "uniform", "split", "unpadded"),
            micro_batches=whole_number("micro_batches", self.micro_batches, most=MAX_ROWS),
            pieces=optional_number("micro_batches", self.pieces, self.micro_batches, MAX_ROWS),
            pad_to_multiple_of=optional_number("pad_to_multiple_of", self.pad_to_multiple_of, most=MAX_LENGTH),
            too_long=one_of("too_long", self.too_long, "error", "drop", "alone"),
            quadratic=None if self.quadratic is None else real_number("quadratic", self.quadratic, zero=False),
        )
        if self.quadratic is not None and self.quadratic < 1:
            raise ValueError(
                f"quadratic is the length at which attention doubles a row's cost, so {self.quadratic} is too small."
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
        if self.strategy == "unpadded":
            return Cost(quadratic=self.quadratic)
        return Padded(self.pad_to_multiple_of, quadratic=self.quadratic)

    def ticks(self, sizes: Array) -> Ticks:
        """Gives each part's cost as the kernels take it."""
        ticks = in_ticks(self.cost.of_parts(sizes))
        if ticks.values.ndim > 1 and ticks.values.shape[1] > MAX_PARTS:
            raise ValueError(
                f"The lengths have {ticks.values.shape[1]:,} parts a row, and at most {MAX_PARTS} can be grouped. "
                "If these are rows of tokens, pass fb.lengths_of(dataset) instead."
            )
        return ticks

    def planner(self, sizes: object, world_size: int = 1) -> Planner:
        checked = as_sizes(sizes)
        if self.strategy not in ("uniform", "sorted"):
            return (SplitPlanner if self.strategy == "split" else RandomPlanner)(self, checked, world_size)
        ticks = self.ticks(checked)
        return (SortedPlanner if ticks.values.ndim == 1 else TiledPlanner)(self, checked, world_size, ticks)


@dataclass(frozen=True)
class InOrderSpec(BatchSpec):
    """For `Loader(shuffle=False)`."""

    shuffle: bool = False

    def planner(self, sizes: object, world_size: int = 1) -> Planner:
        return InOrderPlanner(self, as_sizes(sizes), world_size)


class RandomPlanner(Planner):
    """For "random", and for "unpadded", which deals a step's rows so that ranks have like costs."""

    spec: BatchSpec

    def __init__(self, spec: BatchSpec, sizes: Array, world_size: int) -> None:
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


class InOrderPlanner(RandomPlanner):
    """Keeps the rows in the dataset's order, in every epoch."""

    def plan(self, epoch: int) -> Plan:
        order, kept = np.arange(len(self.sizes)), self._offsets[-1]
        return Plan(order[:kept], self._offsets, order[kept:])


class SplitPlanner(RandomPlanner):
    """With a `pass_cost`, an epoch has `batches` at least, and more in the steps where that pays."""

    def __init__(self, spec: BatchSpec, sizes: Array, world_size: int) -> None:
        super().__init__(spec, sizes, world_size)
        steps, pieces = every(spec.micro_batches * world_size, self.batches), spec.pieces or spec.micro_batches
        self._step_offsets, self._ticks = self._offsets[steps], spec.ticks(sizes)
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
