"""Epochs, ranks and saved state, for every sampler."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch.utils.data import Sampler

from fastbatch._core.arguments import Int64s, rank_among, whole_number
from fastbatch.common.log import logger
from fastbatch.planning.cursor import Cursor, State
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner
from fastbatch.samplers import upstream
from fastbatch.samplers.state import Position, check_identity, identity_of, replanned


@dataclass
class _Progress:
    """How far a pass has drawn. The sampler keeps this, not the pass, so that no cycle holds a plan in memory."""

    start: Position
    consumed: int


class PlannedSampler(Sampler[list[int]]):
    """Yields one rank's share of a planner's batches.

    It has no `batch_size` attribute: accelerate would take all batches to be that size, and lose rows.
    """

    def __init__(self, planner: Planner, rank: int) -> None:
        self._planner = planner
        self._rank, self._world_size = rank_among(rank, planner.world_size)
        self._next = Position(0)
        self._loaded: Position | None = None
        self._latest: _Progress | None = None
        self._cached: tuple[Position, Plan] | None = None
        if len(planner.too_long_rows) and rank == 0:
            logger.warning("fastbatch: %s rows are too long and are dropped.", f"{len(planner.too_long_rows):,}")

    @property
    def sampler(self) -> "PlannedSampler":
        """Where Lightning and accelerate look for `set_epoch`."""
        return self

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        return self._planner.batches // self._world_size

    def __iter__(self) -> "PlanCursor":
        ranks, cuts_batches = upstream.sharding_of_caller()
        if ranks > 1 and (self._world_size > 1 or len(self) % ranks or cuts_batches):
            raise ValueError(
                "accelerate is sharding this sampler's batches, which would lose or repeat rows. "
                "Use fb.Loader, or give the sampler rank= and world_size= and do not prepare its DataLoader."
            )
        return PlanCursor(self)

    def plan(self, epoch: int = 0) -> Plan:
        """That epoch's batches for all ranks, and the rows it drops."""
        return self._plan_at(Position(whole_number("epoch", epoch, 0)))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. Without it, each finished pass moves on by one."""
        if whole_number("epoch", epoch, 0) != self._next.epoch:
            if self._next is self._loaded and upstream.is_called_by_prepared_loader():
                raise ValueError(
                    f"accelerate is starting epoch {epoch}, but the loaded state is in epoch {self._next.epoch}. "
                    f"Call set_epoch({self._next.epoch}) on the prepared loader first."
                )
            self._next = Position(int(epoch))
        if self._latest and self._latest.start.epoch != epoch:
            self._latest = None

    def state_dict(self, consumed: int | None = None) -> State:
        """Where the sampler stands, as plain JSON that is the same on every rank.

        Workers draw ahead of training. With them, pass as `consumed` the batches that this rank
        has trained on in this epoch, counting those before a resume.
        """
        position = self._latest.start if self._latest else self._next
        if consumed is None:
            consumed = self._latest.consumed if self._latest else position.consumed
        consumed = whole_number("consumed, which counts from the epoch's start,", consumed, position.consumed)
        position = self._normalized(replace(position, consumed=consumed))
        place = {"epoch": position.epoch, "consumed": position.consumed, "earlier": [*map(list, position.earlier)]}
        return self._identity | {"world_size": self._world_size} | place

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved state, also one from another number of ranks.

        A state that an earlier release saved goes on with that release's batches, in all later epochs too.
        """
        version = check_identity(state, self._identity)
        try:
            epoch, consumed = (whole_number(name, state[name], 0) for name in ("epoch", "consumed"))
            ranks = whole_number("world_size", state["world_size"])
            earlier = tuple((whole_number("ranks", w), whole_number("consumed", c, 0)) for w, c in state["earlier"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The sampler state is damaged ({error!r}). Resume from another checkpoint.") from error
        position = Position(epoch, consumed, earlier)
        if ranks != self._world_size and consumed > position.replanned_at:
            position = replace(position, earlier=(*earlier, (ranks, consumed)))
        before = self._planner
        try:
            if version != before.spec.version:
                self._plan_by(replace(before.spec, version=version).planner(before.sizes, self._world_size))
            self._next = self._loaded = self._normalized(position)
        except ValueError:
            self._plan_by(before)
            raise
        self._latest = None

    def _plan_by(self, planner: Planner) -> None:
        self._planner, self._cached, self._identity = planner, None, identity_of(planner)

    @cached_property
    def _identity(self) -> State:
        return identity_of(self._planner)

    def _normalized(self, position: Position) -> Position:
        """The end of an epoch is the start of the next."""
        left = len(self._plan_at(position)) // self._world_size if position.earlier else len(self)
        end = position.replanned_at + left
        if not position.replanned_at <= position.consumed <= end:
            raise ValueError(f"consumed is {position.consumed:,}, but the epoch has {end:,} batches a rank.")
        return Position(position.epoch + 1) if position.consumed == end and end else position

    def _plan_at(self, position: Position) -> Plan:
        key = replace(position, consumed=0)
        if self._cached is None or self._cached[0] != key:
            self._cached = None  # Two plans need not be in memory at once.
            self._cached = key, (replanned(self._planner, key) if key.earlier else self._planner.plan(key.epoch))
        return self._cached[1]


def planner_of(sampler: PlannedSampler) -> Planner:
    return sampler._planner


class _Indices(list[int]):
    """A `Table` hands the place on to the collator, whose masks then depend on neither workers nor restarts."""

    __slots__ = ("place",)
    place: tuple[int, ...]


class PlanCursor(Cursor[list[int]]):
    """One pass over a sampler. It takes its place at the first draw, as loaders make iterators they never use."""

    _progress: _Progress

    def __init__(self, sampler: PlannedSampler) -> None:
        self._sampler = sampler
        self._plan: Plan | None = None
        self._finished = False

    @property
    def coming_epoch(self) -> int:
        return self._sampler._next.epoch

    def start(self) -> int:
        """Takes its place now, and returns the batches of this epoch that lie before it."""
        sampler = self._sampler
        self._plan = sampler._plan_at(sampler._next)
        self._progress = sampler._latest = _Progress(sampler._next, sampler._next.consumed)
        return self._progress.consumed

    def next_rows(self) -> Int64s | None:
        if self._finished:
            return None
        if self._plan is None:
            self.start()
        plan, progress, sampler = self._plan, self._progress, self._sampler
        assert plan is not None
        ranks, offsets = sampler._world_size, plan.offsets
        batch, batches = (progress.consumed - progress.start.replanned_at) * ranks + sampler._rank, len(offsets) - 1
        if batch + ranks >= batches:
            self._finished, self._plan = True, None
            if sampler._next.epoch == progress.start.epoch:
                sampler._next = Position(progress.start.epoch + 1)
        if batch >= batches:
            return None
        progress.consumed += 1
        return plan.indices[offsets.item(batch) : offsets.item(batch + 1)]

    def __next__(self) -> list[int]:
        if (rows := self.next_rows()) is None:
            raise StopIteration
        indices, sampler = _Indices(rows.tolist()), self._sampler
        indices.place = sampler._planner.spec.seed, self._progress.start.epoch, sampler._rank, self._progress.consumed
        return indices

    def state_dict(self) -> State:
        """Without "finished", a run stopped at its last batch would take the next epoch for the rest of this one."""
        return {"finished": self._finished, "sampler": self._sampler.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._finished, self._plan = state["finished"], None
        if "sampler" in state:  # The first release left this to StatefulDataLoader, which saves the sampler's too.
            self._sampler.load_state_dict(state["sampler"])
