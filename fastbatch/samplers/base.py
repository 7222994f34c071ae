"""Epochs, ranks and saved state, for every sampler."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch.utils.data import Sampler

from fastbatch._core.arguments import Int64s, rank_among, whole_number
from fastbatch.common.log import logger
from fastbatch.common.passes import FREE_PEEKS
from fastbatch.common.peers import EpochSync
from fastbatch.planning.cursor import Cursor, State
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner
from fastbatch.samplers import upstream
from fastbatch.samplers.state import Position, check_contents, check_identity, check_ranks, identity_of, replanned
from fastbatch.table.contents import Contents


@dataclass
class _Pass:
    """How far a pass has come. The sampler keeps this, and not the cursor, which holds a plan."""

    start: Position
    # The batches from `start` to the epoch's end, those that were drawn, and those of a mere peek.
    left: int
    drawn: int = 0
    peek: int = 1
    has_ended: bool = False
    has_moved_on: bool = False
    # Whether the program has since chosen where to go on.
    is_overruled: bool = False
    loader: upstream.LoaderPass | None = None

    @property
    def handed_out(self) -> int:
        return self.drawn if self.loader is None else self.loader.handed_out()

    @property
    def was_an_epoch(self) -> bool:
        return self.handed_out > self.peek or (self.has_ended and self.handed_out == self.left)

    def without_loader(self) -> "_Pass":
        return replace(self, drawn=self.handed_out, loader=None)


class PlannedSampler(Sampler[list[int]]):
    """Yields one rank's share of a planner's batches.

    It has no `batch_size` attribute: accelerate would take all batches to be that size, and lose rows.
    """

    def __init__(self, planner: Planner, rank: int, contents: Contents | None = None) -> None:
        """`contents` are those of the rows, if the sampler's maker has seen them."""
        self._planner, self._contents = planner, contents or {}
        self._rank, self._world_size = rank_among(rank, planner.world_size)
        self._next = Position(0)
        self._loaded: Position | None = None
        self._latest: _Pass | None = None
        self._passes_in_a_row = 0
        self._sync = EpochSync("sampler", self._world_size)
        self._cached: tuple[Position, Plan] | None = None
        if len(planner.too_long_rows) and rank == 0:
            logger.warning("fastbatch: %s rows are too long and are dropped.", f"{len(planner.too_long_rows):,}")

    def __getstate__(self) -> State:
        return vars(self) | {"_latest": self._latest and self._latest.without_loader()}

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
        loader, latest = upstream.calling_pass(self), self._latest
        if latest is not None and latest.loader is not None and latest.loader == loader:
            self._latest = latest.without_loader()  # Its count is about to start again.
        return PlanCursor(self, checks_ranks=True, loader=loader)

    def plan(self, epoch: int = 0) -> Plan:
        """That epoch's batches for all ranks, and the rows it drops."""
        return self._plan_at(Position(whole_number("epoch", epoch, 0)))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. Without it, each pass moves on by one, unless it is a peek at one batch."""
        self._passes_in_a_row = 0
        self._move_on()
        self._sync.choose_epoch()
        if whole_number("epoch", epoch, 0) != self._next.epoch:
            if self._next is self._loaded and upstream.is_called_by_prepared_loader():
                raise ValueError(
                    f"accelerate is starting epoch {epoch}, but the loaded state is in epoch {self._next.epoch}. "
                    f"Call set_epoch({self._next.epoch}) on the prepared loader first."
                )
            self._next = Position(int(epoch))
        if self._latest and self._latest.start.epoch != epoch:
            self._latest.is_overruled, self._latest = True, None

    def state_dict(self, consumed: int | None = None) -> State:
        """Where the sampler stands, as plain JSON that is the same on every rank.

        It counts the batches that the sampler, or the DataLoader over it, has handed out. If other code holds some
        back, pass as `consumed` those that this rank has trained on in this epoch, counting those before a resume.
        """
        position = self._latest.start if self._latest else self._next
        consumed = self._consumed() if consumed is None else consumed
        consumed = whole_number("consumed, which counts from the epoch's start,", consumed, position.consumed)
        position = self._normalized(replace(position, consumed=consumed))
        place = {"epoch": position.epoch, "consumed": position.consumed, "earlier": [*map(list, position.earlier)]}
        contents = {"contents": self._contents} if self._contents else {}
        return self._identity | contents | {"world_size": self._world_size} | place

    def _consumed(self) -> int:
        if (latest := self._latest) is None:
            return self._next.consumed
        if latest.loader is None or latest.loader.counts_by_itself:
            return latest.start.consumed + latest.drawn
        if not latest.loader.is_in_order and 0 < latest.handed_out < latest.left:
            raise ValueError("A DataLoader with in_order=False has no place to resume from. Leave that option out.")
        return latest.start.consumed + latest.handed_out

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved state, also one from another number of ranks.

        A state that an earlier release saved goes on with that release's batches, in all later epochs too.
        """
        version = check_identity(state, self._identity)
        check_contents(state, self._contents)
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
        if self._latest is not None:
            self._latest.is_overruled = True
        self._latest, self._passes_in_a_row = None, 0
        self._sync.choose_epoch()

    def _move_on(self) -> bool:
        """Moves to the next epoch if the latest pass has used this one. Only afterwards is it known what a pass was."""
        latest = self._latest
        if latest is None or latest.has_moved_on or not (latest.was_an_epoch or self._passes_in_a_row > FREE_PEEKS):
            return False
        self._passes_in_a_row = 0 if latest.was_an_epoch else self._passes_in_a_row
        self._next, latest.has_moved_on = Position(latest.start.epoch + 1), True
        return True

    def _begin_pass(self, checks_ranks: bool) -> tuple[_Pass, Plan]:
        if self._move_on() and checks_ranks and self._latest is not None:
            self._sync.leave(self._latest.start.epoch, self._latest.handed_out)
        start, plan = self._next, self._plan_at(self._next)
        self._passes_in_a_row += 1
        self._latest = _Pass(start, start.replanned_at + len(plan) // self._world_size - start.consumed)
        return self._latest, plan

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

    _pass: _Pass

    def __init__(
        self, sampler: PlannedSampler, checks_ranks: bool = False, loader: upstream.LoaderPass | None = None
    ) -> None:
        self._sampler, self._checks_ranks, self._loader = sampler, checks_ranks, loader
        self._plan: Plan | None = None
        self._finished = False
        # The ranks are checked when more batches than this are handed out, which is ever more rarely.
        self._unchecked: int | None = None

    def start(self, peek: int = 1) -> Position:
        """Takes its place now. A pass of at most `peek` batches will not count as an epoch."""
        self._pass, self._plan = self._sampler._begin_pass(self._checks_ranks)
        self._pass.peek, self._pass.loader = peek, self._loader
        self._unchecked = peek if self._checks_ranks and self._sampler._sync.has_peers else None
        if self._pass.start.epoch:
            self._compare_ranks()
        return self._pass.start

    def sampler_ahead(self) -> PlannedSampler:
        """A twin whose next pass is this one, to read ahead on while this cursor counts what is handed out."""
        twin = copy.copy(self._sampler)
        twin._latest = None
        return twin

    def coming_rows(self) -> Int64s | None:
        """Gives the next batch's rows, without counting it."""
        current, plan, sampler = self._pass, self._plan, self._sampler
        if current.drawn == current.left or plan is None:
            return None
        step = current.start.consumed - current.start.replanned_at + current.drawn
        batch = step * sampler._world_size + sampler._rank
        return plan.indices[plan.offsets.item(batch) : plan.offsets.item(batch + 1)]

    def count(self, batches: int = 1) -> None:
        """Call it as the last thing before they are handed out."""
        current, sampler = self._pass, self._sampler
        if self._unchecked is not None and (handed_out := current.handed_out + batches) > self._unchecked:
            self._compare_ranks()
            sampler._sync.require(current.start.epoch, min(handed_out, current.left))
            self._unchecked = max(min(2 * handed_out, current.left - 1), handed_out)
        # A peek has come between.
        if sampler._latest is not current and not current.is_overruled and current.drawn > current.peek:
            sampler._latest, sampler._next, current.has_moved_on = current, current.start, False
        current.drawn += batches

    def end(self) -> None:
        self._compare_ranks()
        self._pass.has_ended, self._finished, self._plan = True, True, None

    def _compare_ranks(self) -> None:
        """Refuses ranks with other rows. A peek at the first epoch skips this, as one rank may make it alone."""
        if self._checks_ranks and self._sampler._sync.has_peers:
            check_ranks(self._sampler._sync.name, self._sampler._identity, self._sampler._contents)

    def __next__(self) -> list[int]:
        if self._loader is not None:
            self._loader.note_draw()
        if self._finished:
            raise StopIteration
        if self._plan is None:
            self.start()
        if (rows := self.coming_rows()) is None:
            self.end()
            raise StopIteration
        indices, sampler, current = _Indices(rows.tolist()), self._sampler, self._pass
        number = current.start.consumed + current.drawn + 1
        indices.place = sampler._planner.spec.seed, current.start.epoch, sampler._rank, number
        self.count()
        return indices

    def state_dict(self) -> State:
        """Without "finished", a run stopped at its last batch would take the next epoch for the rest of this one."""
        is_at_end = self._plan is not None and self._pass.drawn == self._pass.left
        return {"finished": self._finished or is_at_end, "sampler": self._sampler.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._finished, self._plan = state["finished"], None
        if "sampler" in state:  # The first release left this to StatefulDataLoader, which saves the sampler's too.
            self._sampler.load_state_dict(state["sampler"])
