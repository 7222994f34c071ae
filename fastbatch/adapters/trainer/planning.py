"""Choosing the batches for a Trainer."""

from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import islice
from typing import Any

import numpy as np

from fastbatch._core.arguments import Int64s, whole_number
from fastbatch._core.plans import stream_key
from fastbatch.adapters.trainer.loading import Draw
from fastbatch.adapters.trainer.savings import real_lengths
from fastbatch.collators.kinds import parts_of
from fastbatch.planning.batches import USUAL_PIECES, BatchPlanner, BatchSpec
from fastbatch.planning.cost import Padded, padding_of
from fastbatch.planning.packs import PackPlanner, PackSpec
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner
from fastbatch.planning.spec import Spec
from fastbatch.samplers.base import PlannedSampler, planner_of
from fastbatch.table.table import lengths_of

OPTIONS = tuple(field.name for field in fields(BatchSpec) if field.name not in ("pieces", "balanced"))


def data_seed(args: Any) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)


def with_defaults(trainer: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The options with the trainer's seed, and its batch size unless there is a token budget."""
    size = {"batch_size": trainer._train_batch_size} if given.get("max_tokens") is None else {}
    return {"seed": data_seed(trainer.args), **size, **given}


def planner_from_options(trainer: Any, column: str, given: dict[str, Any]) -> Planner:
    args, collator = trainer.args, trainer.data_collator
    options = {"drop_last": args.dataloader_drop_last, **with_defaults(trainer, given)}
    lengths = lengths_of(trainer.train_dataset, column)
    if parts_of(collator).packer and collator.capacity and not {"strategy", "max_tokens", "micro_batches"} & set(given):
        return PackSpec(collator.capacity, **options).planner(lengths, args.world_size)
    options.setdefault("pad_to_multiple_of", padding_of(collator).multiple)
    if options.get("strategy") == "split":
        accumulated = args.gradient_accumulation_steps
        pieces = options.get("micro_batches", USUAL_PIECES if accumulated == 1 else accumulated)
        options["pieces"] = whole_number("micro_batches, with this gradient_accumulation_steps,", pieces, accumulated)
        options["micro_batches"] = accumulated
    if options.get("strategy") == "unpadded":
        if "micro_batches" in options:
            raise ValueError('strategy="unpadded" takes its steps from gradient_accumulation_steps, not micro_batches.')
        options["micro_batches"] = args.gradient_accumulation_steps
        lengths = real_lengths(trainer.train_dataset, column, lengths)
    return BatchSpec(**options).planner(lengths, args.world_size)


def planner_from_sampler(trainer: Any, sampler: PlannedSampler) -> Planner:
    """The sampler's batches for the trainer's ranks, whatever ranks it was made for."""
    planner, args = planner_of(sampler), trainer.args
    if len(planner.sizes) != len(trainer.train_dataset):
        raise ValueError(
            f"The sampler has {len(planner.sizes):,} rows and trainer.train_dataset has "
            f"{len(trainer.train_dataset):,}. Build it from fb.lengths_of(trainer.train_dataset)."
        )
    spec = replace(planner.spec, drop_last=planner.spec.drop_last or args.dataloader_drop_last)
    same = (planner.spec, planner.world_size) == (spec, args.world_size)
    return planner if same else spec.planner(planner.sizes, args.world_size)


def check_agreement(planner: Planner, collator: Any) -> None:
    if isinstance(planner, PackPlanner):
        if not parts_of(collator).packer or collator.capacity not in (None, planner.spec.capacity):
            raise ValueError(
                f"The sampler fills packs of capacity {planner.spec.capacity:,}, and the collator does not. "
                f"Pass data_collator=fb.PackingCollator(tokenizer, model=model, capacity={planner.spec.capacity})."
            )
        return
    planned, budget = getattr(planner.spec, "pad_to_multiple_of", None) or 1, getattr(planner.spec, "max_tokens", None)
    padded = padding_of(collator).multiple or 1
    if planned != padded and (planned > 1 or budget):
        raise ValueError(
            f"pad_to_multiple_of is {planned} in the sampler and {padded} in the collator. Give both the same."
        )
    refuse_fixed_widths(collator, budget)


def refuse_fixed_widths(collator: Any, max_tokens: int | None) -> None:
    """For batches that are not planned as packs."""
    if parts_of(collator).packer and collator.capacity:
        raise ValueError(
            f"The collator pads lines to capacity={collator.capacity:,}, which only PackingSampler fills. For a "
            "stream, a strategy or max_tokens, leave capacity out: each batch is then one line without padding."
        )
    if max_tokens and padding_of(collator).fixed:
        raise ValueError('The collator has padding="max_length", so batches would exceed max_tokens. Remove that.')


def counted(plan: Plan) -> str:
    line = f"fastbatch: {len(plan.indices):,} rows in {len(plan):,} batches"
    return f"{line}, {len(plan.dropped):,} dropped" if len(plan.dropped) else line


def describe(planner: Planner, sampler: PlannedSampler, collator: Any) -> str:
    """One line: the padding of random batches of the same mean size, and of ours."""
    plan = sampler.plan(0)
    line = counted(plan)
    if padding_of(collator).fixed:
        return f'{line}; the collator has padding="max_length", so no padding is saved'
    if planner.sizes.ndim == 1 and len(planner.sizes) > 1 and planner.sizes.min() == planner.sizes.max():
        return f"{line}; all rows are equally long. If the tokenizer padded them, turn that off to save padding"
    spec, sizes = planner.spec, planner.sizes[np.sort(plan.indices)]
    splits = isinstance(spec, BatchSpec) and spec.strategy == "split" and spec.batch_size
    size = splits or max(round(len(plan.indices) / max(len(plan), 1)), 1)
    random = BatchSpec(size, strategy="random", seed=spec.seed).planner(np.zeros(len(sizes), np.int32)).plan(0)
    cost = spec.cost if isinstance(spec.cost, Padded) else Padded()
    real, before = type(cost)().of_rows(sizes).sum(), cost.of_batches(sizes[random.indices], random.offsets).sum()
    computed = real if parts_of(collator).packer and collator.capacity is None else planner.computed(plan)
    waste = [1 - real / total if total else 0 for total in (before, computed)]
    return f"{line}; padding {waste[0]:.1%} with random batches, {waste[1]:.1%} now"


class TrainingDraws:
    """A sampler's batches as Trainer counts them. A split step keeps its number of draws, however it is cut."""

    def __init__(self, planner: Planner, rank: int, accumulated: int) -> None:
        self.sampler, self._rank = PlannedSampler(planner, rank), rank
        self._batches_per_draw: Int64s = np.ones(len(self.sampler), np.int64)
        if isinstance(planner, BatchPlanner) and planner.spec.strategy == "split":
            micro_batches = planner.spec.micro_batches
            if micro_batches % accumulated:
                raise ValueError(
                    f"The sampler's micro_batches={micro_batches} is no multiple of gradient_accumulation_steps="
                    f'{accumulated}, so its steps are not the trainer\'s. Use attach(trainer, strategy="split").'
                )
            draws = -(-accumulated * planner.step_batches // micro_batches)
            place = np.arange(draws.sum()) - np.repeat(draws.cumsum() - draws, draws)
            self._batches_per_draw = (np.repeat(planner.step_pieces, draws) + place) // np.repeat(draws, draws)

    @property
    def planner(self) -> Planner:
        return planner_of(self.sampler)

    def replan(self, spec: Spec) -> None:
        """For a spec that has the same steps."""
        self.sampler = PlannedSampler(spec.planner(self.planner.sizes, self.planner.world_size), self._rank)

    def __len__(self) -> int:
        return len(self._batches_per_draw)

    def __iter__(self) -> Iterator[Draw]:
        batches = iter(self.sampler)
        key = stream_key(self.planner.spec.seed, batches.coming_epoch, self._rank)
        for number, count in enumerate(self._batches_per_draw):
            yield Draw(islice(batches, count), stream_key(key, number))
