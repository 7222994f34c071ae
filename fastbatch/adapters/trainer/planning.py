"""Choosing the batches for a Trainer."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from fastbatch._core.arguments import Int64s, whole_number
from fastbatch._core.plans import stream_key
from fastbatch.adapters.trainer.loading import Draw
from fastbatch.adapters.trainer.savings import real_lengths
from fastbatch.collators.packing import Packer
from fastbatch.mixing.lengths import lengths_of
from fastbatch.planning.batches import BatchPlanner
from fastbatch.planning.packs import PackPlanner
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner
from fastbatch.planning.shapes import ShapePlanner
from fastbatch.samplers.base import PlannedSampler

OPTIONS = (
    "batch_size",
    "max_tokens",
    "strategy",
    "micro_batches",
    "pad_to_multiple_of",
    "too_long",
    "drop_last",
    "seed",
)
_DEFAULT_PIECES = 4


def data_seed(args: Any) -> int:
    return int(args.seed if args.data_seed is None else args.data_seed)


def with_defaults(trainer: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The options with the trainer's seed, and its batch size unless there is a token budget."""
    size = {"batch_size": trainer._train_batch_size} if given.get("max_tokens") is None else {}
    return {"seed": data_seed(trainer.args), **size, **given}


def planner_from_options(trainer: Any, column: str, given: dict[str, Any]) -> Planner:
    args, collator = trainer.args, trainer.data_collator
    options = {"drop_last": args.dataloader_drop_last, "world_size": args.world_size, **with_defaults(trainer, given)}
    lengths = lengths_of(trainer.train_dataset, column)
    if (
        isinstance(collator, Packer)
        and collator.capacity
        and not {"strategy", "max_tokens", "micro_batches"} & set(given)
    ):
        return PackPlanner(lengths, collator.capacity, **options)
    options.setdefault("pad_to_multiple_of", getattr(collator, "pad_to_multiple_of", None))
    if options.get("strategy") == "split":
        accumulated = args.gradient_accumulation_steps
        pieces = options.get("micro_batches", _DEFAULT_PIECES if accumulated == 1 else accumulated)
        options["pieces"] = whole_number("micro_batches, with this gradient_accumulation_steps,", pieces, accumulated)
        options["micro_batches"] = accumulated
    if options.get("strategy") == "unpadded":
        if "micro_batches" in options:
            raise ValueError('strategy="unpadded" takes its steps from gradient_accumulation_steps, not micro_batches.')
        options["micro_batches"] = args.gradient_accumulation_steps
        planner = BatchPlanner(real_lengths(trainer.train_dataset, column, lengths), **options)
        planner.stored_lengths = None if np.array_equal(lengths, planner.sizes) else lengths
        return planner
    return BatchPlanner(lengths, **options)


def planner_from_sampler(trainer: Any, sampler: PlannedSampler) -> Planner:
    """The sampler's batches for the trainer's ranks, whatever ranks it was made for."""
    planner, args = sampler._planner, trainer.args
    if len(planner.sizes) != len(trainer.train_dataset):
        raise ValueError(
            f"The sampler has {len(planner.sizes):,} rows and trainer.train_dataset has "
            f"{len(trainer.train_dataset):,}. Build it from fb.lengths_of(trainer.train_dataset)."
        )
    drop_last = planner.drop_last or args.dataloader_drop_last
    if (planner.world_size, planner.drop_last) == (args.world_size, drop_last):
        return planner
    return planner.among(slice(None), args.world_size, drop_last)


def check_agreement(planner: Planner, collator: Any) -> None:
    if isinstance(planner, PackPlanner):
        if not isinstance(collator, Packer) or collator.capacity not in (None, planner.capacity):
            raise ValueError(
                f"The sampler fills packs of capacity {planner.capacity:,}, and the collator does not. "
                f"Pass data_collator=fb.PackingCollator(tokenizer, model=model, capacity={planner.capacity})."
            )
        return
    planned, budget = planner.options["pad_to_multiple_of"] or 1, planner.options.get("max_tokens")
    padded = getattr(collator, "pad_to_multiple_of", None) or 1
    if planned != padded and (planned > 1 or budget):
        raise ValueError(
            f"pad_to_multiple_of is {planned} in the sampler and {padded} in the collator. Give both the same."
        )
    refuse_fixed_widths(collator, budget)


def refuse_fixed_widths(collator: Any, max_tokens: int | None) -> None:
    """For batches that are not planned as packs."""
    if isinstance(collator, Packer) and collator.capacity:
        raise ValueError(
            f"The collator pads lines to capacity={collator.capacity:,}, which only PackingSampler fills. For a "
            "stream, a strategy or max_tokens, leave capacity out: each batch is then one line without padding."
        )
    if max_tokens and pads_to_fixed_width(collator):
        raise ValueError('The collator has padding="max_length", so batches would exceed max_tokens. Remove that.')


def pads_to_fixed_width(collator: Any) -> bool:
    return bool(getattr(collator, "_fixed_width", 0)) or getattr(collator, "padding", None) == "max_length"


def fixed_width(collator: Any) -> int:
    """The width that the collator pads every batch to, or 0."""
    if getattr(collator, "padding", None) == "max_length":
        return int(getattr(collator, "max_length", None) or collator.tokenizer.model_max_length)
    return int(getattr(collator, "_fixed_width", 0))


def counted(plan: Plan) -> str:
    line = f"fastbatch: {len(plan.indices):,} rows in {len(plan):,} batches"
    return f"{line}, {len(plan.dropped):,} dropped" if len(plan.dropped) else line


def describe(planner: Planner, sampler: PlannedSampler, collator: Any) -> str:
    """One line: the padding of random batches of the same mean size, and of ours."""
    plan = sampler.plan(0)
    line = counted(plan)
    if pads_to_fixed_width(collator):
        return f'{line}; the collator has padding="max_length", so no padding is saved'
    if planner.sizes.ndim == 1 and len(planner.sizes) > 1 and planner.sizes.min() == planner.sizes.max():
        return f"{line}; all rows are equally long. If the tokenizer padded them, turn that off to save padding"
    size = max(round(len(plan.indices) / max(len(plan), 1)), 1)
    if planner.options.get("strategy") == "split":
        size = planner.options["batch_size"]
    real, computed = planner.tokens(plan)
    if isinstance(collator, Packer) and collator.capacity is None:
        computed = real
    sizes = planner.sizes[np.sort(plan.indices)]
    multiple = planner.options.get("pad_to_multiple_of")
    if isinstance(planner, ShapePlanner):
        shuffled = sizes[BatchPlanner(sizes[:, 0], size, strategy="random").plan(0).indices]
        starts = np.arange(0, len(shuffled), size)
        before = int(
            np.maximum.reduceat(shuffled, starts).prod(axis=1, dtype=float) @ np.diff([*starts, len(shuffled)])
        )
    else:
        random = BatchPlanner(sizes, size, strategy="random", pad_to_multiple_of=multiple, seed=planner.seed)
        before = random.tokens(random.plan(0))[1]
    waste = [1 - real / total if total else 0 for total in (before, computed)]
    return f"{line}; padding {waste[0]:.1%} with random batches, {waste[1]:.1%} now"


class TrainingDraws:
    """A sampler's batches as Trainer counts them. A split step keeps its number of draws, however it is cut."""

    def __init__(self, sampler: PlannedSampler, accumulated: int) -> None:
        self.sampler = sampler
        planner = sampler._planner
        self._batches_per_draw: Int64s = np.ones(len(sampler), np.int64)
        if isinstance(planner, BatchPlanner) and planner.strategy == "split":
            micro_batches = planner.options["micro_batches"]
            if micro_batches % accumulated:
                raise ValueError(
                    f"The sampler's micro_batches={micro_batches} is no multiple of gradient_accumulation_steps="
                    f'{accumulated}, so its steps are not the trainer\'s. Use attach(trainer, strategy="split").'
                )
            draws = -(-accumulated * planner.step_batches // micro_batches)
            place = np.arange(draws.sum()) - np.repeat(draws.cumsum() - draws, draws)
            self._batches_per_draw = (np.repeat(planner.step_pieces, draws) + place) // np.repeat(draws, draws)

    def __len__(self) -> int:
        return len(self._batches_per_draw)

    def __iter__(self) -> Iterator[Draw]:
        sampler = self.sampler
        key = stream_key(sampler._planner.seed, sampler._next.epoch, sampler._rank)
        batches = iter(sampler)
        for number, count in enumerate(self._batches_per_draw):
            yield Draw(islice(batches, count), stream_key(key, number))
