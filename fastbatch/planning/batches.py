"""Batches by size or token budget."""

from dataclasses import dataclass, field

from fastbatch._core.arguments import one_of, optional_number, real_number, token_limit, whole_number
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS
from fastbatch.planning.cost import NO_LIMIT, Cost, Padded, Summed
from fastbatch.planning.grouped import SortedPlanner, TiledPlanner
from fastbatch.planning.planner import Planner, padded_ticks
from fastbatch.planning.sizes import as_sizes
from fastbatch.planning.spec import Spec
from fastbatch.planning.steps import RandomPlanner, SplitPlanner

USUAL_PIECES = 4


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
            return Summed(self.quadratic)
        return Padded(self.pad_to_multiple_of, quadratic=self.quadratic)

    def planner(self, sizes: object, world_size: int = 1) -> Planner:
        checked = as_sizes(sizes)
        if self.strategy not in ("uniform", "sorted"):
            return (SplitPlanner if self.strategy == "split" else RandomPlanner)(self, checked, world_size)
        ticks = padded_ticks(self, checked)
        return (SortedPlanner if ticks.values.ndim == 1 else TiledPlanner)(self, checked, world_size, ticks)
