"""The loader for a loop of the user's own."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from fastbatch._core.arguments import one_of, optional_number, rank_among, whole_number
from fastbatch.collators.kinds import CausalLMCollator, parts_of
from fastbatch.common.log import warn
from fastbatch.common.randomness import fixed_random_state
from fastbatch.planning.cursor import State
from fastbatch.planning.plan import Plan
from fastbatch.samplers.base import PlanCursor, PlannedSampler, planner_of
from fastbatch.table.row_source import Collate, NoLengths
from fastbatch.table.sources import Rows, rows_at, source_of
from fastbatch.training import ranks
from fastbatch.training.batches import PlannedBatches
from fastbatch.training.collation import Collation, indexed_rows
from fastbatch.training.contents import sampled_contents
from fastbatch.training.device import on_device
from fastbatch.training.measure import USUAL_COLUMN, Measurer
from fastbatch.training.planning import OPTIONS, LoopSettings, most_tokens
from fastbatch.training.weights import LossItems, StepWeights, WeightedBatch

_LOADER_OPTIONS = ["column", "rank", "world_size"]


class Loader:
    """This rank's batches, each row once an epoch, for a loop of your own, accelerate or Lightning.

    The options are `BatchSampler`'s, and `column` as in `attach`. A collator with a capacity gets packs. The rank is
    that of torch.distributed, unless you pass `rank` and `world_size`. Each pass moves on by an epoch, unless it is
    a peek at one batch or step. `shuffle=False` keeps the dataset's order, as predictions need.

    >>> import fastbatch as fb
    >>> loader = Loader([{"input_ids": [7] * n} for n in (1, 9, 2, 8)], fb.Collator(pad_token_id=0), batch_size=2)
    >>> [tuple(batch["input_ids"].shape) for batch in loader]
    [(2, 9), (2, 2)]
    """

    # Lightning asks for it.
    batch_sampler = None

    def __init__(
        self,
        data: object,
        collator: Collate,
        batch_size: int | None = None,
        *,
        device: torch.device | str | int | None = None,
        num_workers: int = 0,
        shuffle: bool = True,
        **sampler_options: Any,
    ) -> None:
        data = indexed_rows(data, collator, "Loader")
        if unknown := sampler_options.keys() - {*OPTIONS, *_LOADER_OPTIONS}:
            raise TypeError(f"Loader has no option {min(unknown)!r}. It takes {[*OPTIONS, *_LOADER_OPTIONS]}.")
        column, rank, world_size = (sampler_options.pop(name, None) for name in _LOADER_OPTIONS)
        if (rank is None) != (world_size is None):
            raise ValueError("Pass both rank and world_size, or neither.")
        self._given_ranks = None if rank is None else rank_among(rank, world_size)
        self._data, self._collator, self._workers = data, collator, whole_number("num_workers", num_workers, 0)
        self._device = None if device is None or torch.device(device).type == "cpu" else torch.device(device)
        self._options = sampler_options | ({} if batch_size is None else {"batch_size": batch_size})
        if not one_of("shuffle", shuffle, True, False):
            if other := sampler_options.keys() & {"strategy", "max_tokens", "micro_batches"}:
                raise ValueError(
                    f"shuffle=False keeps the dataset's order, and {min(other)} would change it. Pass a batch_size "
                    "alone, or use fb.apply, which groups rows and gives the results in the dataset's order."
                )
            self._options |= {"strategy": "random", "shuffle": False}
        self._micro_batches = whole_number("micro_batches", self._options.get("micro_batches", 1))
        if self._options.get("strategy") in ("split", "unpadded"):
            self._options.pop("micro_batches", None)
        measuring = Collation(collator, budget=math.inf if self._options.get("max_tokens") else None)
        with fixed_random_state():  # Rows that are cropped at random must be equally long on every rank.
            try:
                sizes = Measurer(column or USUAL_COLUMN, measuring).sizes(source_of(data))
            except NoLengths as error:
                raise NoLengths(f"{error} Loader needs each row's length to plan.") from None
        drops_padding = self._options.get("strategy") == "unpadded" or parts_of(collator).packer is not None
        self._sizes, self._ranks = sizes.for_planning(drops_padding), self._given_ranks or ranks.rank_and_world_size()
        self._contents = sampled_contents(source_of(data))
        self._made = self._sampler_for(*self._ranks)

    def _sampler_for(self, rank: int, world_size: int) -> PlannedSampler:
        pieces = {"micro_batches": self._micro_batches} if self._options.get("strategy") == "split" else {}
        loop = LoopSettings(self._collator, world_size, self._micro_batches)
        return PlannedSampler(loop.planner(self._sizes, self._options | pieces), rank, self._contents)

    @property
    def _sampler(self) -> PlannedSampler:
        """A launcher may start the ranks after the loader was made."""
        if self._given_ranks is None and (now := ranks.rank_and_world_size()) != self._ranks:
            sampler = self._sampler_for(*now)
            sampler.load_state_dict(self._made.state_dict())
            self._made, self._ranks = sampler, now
        return self._made

    @property
    def sampler(self) -> "Loader":
        """Where Lightning looks for `set_epoch`."""
        return self

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        return len(self._sampler)

    def plan(self, epoch: int = 0) -> Plan:
        """That epoch's batches for all ranks, and the rows it drops."""
        return self._sampler.plan(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. A state that was loaded for that epoch stands."""
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> State:
        """The batches handed out so far, not those that workers have ready. It is the same on every rank."""
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved state, also one from another number of ranks."""
        self._sampler.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:
        """It starts at the first draw, since Lightning makes its iterator before it loads a state."""
        cursor, collation = self._begin(1)
        if self._workers or self._device is not None or collation.masker or collation.budget or collation.least_sound:
            for batch, _ in self._read_ahead(cursor, collation, lambda _: 0):
                cursor.count()
                yield batch
        else:
            source, collate = source_of(self._data), self._collator
            while (indices := cursor.coming_rows()) is not None:
                rows: Any = rows_at(source, indices) if source.names is None else Rows(source, indices)
                batch = collate(rows)
                cursor.count()
                yield batch
        cursor.end()

    def steps(
        self, micro_batches: int | None = None, *, count: Callable[[Any], int] | None = None
    ) -> Iterator[list[tuple[Any, float]]]:
        """A pass, in optimizer steps of that many batches, each with the weight to multiply its mean loss by.

        The weighted gradients, averaged over ranks, are those of the mean over the whole step. `count` says how many
        items a batch's loss is a mean of. By default those are its labels, or else its rows. Ranks meet once a step.
        """
        size = optional_number("micro_batches", micro_batches) or self._micro_batches
        if size % self._micro_batches:
            raise ValueError(
                f"The loader plans steps of micro_batches={self._micro_batches}, so {size} would cut them."
            )
        ranks.require_group("Loader.steps", world_size := planner_of(self._sampler).world_size)
        count = count or LossItems(shifts=isinstance(self._collator, CausalLMCollator)).count
        cursor, collation = self._begin(size)
        batches, weights = (
            self._read_ahead(cursor, collation, count),
            StepWeights(ranks.gathered if world_size > 1 else None),
        )
        stand_in, uncounted = None, 0
        while step := [WeightedBatch(batch, items) for batch, items in islice(batches, size)]:
            weights.weigh([step])
            labelled = [(weighted.batch, weighted.weight) for weighted in step if weighted.items]
            stand_in, uncounted = labelled[-1][0] if labelled else stand_in, uncounted + len(step)
            if len(labelled) < len(step):
                labelled += _in_place_of_unlabelled(len(step) - len(labelled), stand_in, world_size)
            if labelled:
                cursor.count(uncounted)
                uncounted = 0
                yield labelled
        cursor.count(uncounted)
        cursor.end()

    def _begin(self, peek: int) -> tuple[PlanCursor, Collation]:
        cursor = PlanCursor(sampler := self._sampler, checks_ranks=True)
        cursor.start(peek)
        parts, budget = parts_of(self._collator), most_tokens(planner_of(sampler))
        least = parts.padder.settings.conventions.least_sound if parts.padder else None
        return cursor, Collation(
            self._collator, None, parts.masker, budget=budget, seeds_workers=True, least_sound=least
        )

    def _read_ahead(
        self, cursor: PlanCursor, collation: Collation, count: Callable[[Any], int]
    ) -> Iterator[tuple[Any, int]]:
        """The cursor's batches with their counts, which leaves it where it is."""
        ahead = PlannedBatches(cursor.sampler_ahead(), self._ranks[0])
        pins = self._device is not None and self._device.type == "cuda"
        counted = ((batch, int(count(batch))) for batch in collation.batches(self._data, ahead, self._workers, pins))
        return counted if self._device is None else on_device(counted, self._device)


def _in_place_of_unlabelled(batches: int, stand_in: object, world_size: int) -> list[tuple[Any, float]]:
    """A mean over no labels is NaN, which no weight undoes. Ranks must still make equally many passes."""
    if world_size > 1 and stand_in is None:
        raise ValueError("This rank's first step has no labels, so its loss would be NaN. Filter out rows without any.")
    warn("a batch has no labels, and so adds nothing to the gradient. It is left out of its step.")
    return [(stand_in, 0.0)] * batches if world_size > 1 else []
