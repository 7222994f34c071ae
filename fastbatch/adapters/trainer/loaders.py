"""Trainer's loaders, from its arguments. They are kept from accelerate, which would shard them again."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import ConcatDataset
from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker

from fastbatch._core.telling import tell, warn
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.columns import wanted_and_removed
from fastbatch.adapters.trainer.habits import Habits
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.models.kinds import is_seq2seq
from fastbatch.models.packing import PackingCollator, fit
from fastbatch.models.pass_cost import pass_cost
from fastbatch.planning.interleaved import InterleavedPlanner
from fastbatch.planning.planner import Planner
from fastbatch.planning.spec import PLAN_VERSIONS
from fastbatch.streams.batch_stream import BatchStream, at_version, layout_of
from fastbatch.table.lengths import Measure
from fastbatch.table.parts import Part
from fastbatch.table.row_source import Collate, NoLengths, RowSource
from fastbatch.table.sources import source_of
from fastbatch.table.upstream import version_of
from fastbatch.training.agreement import most_tokens, refuse_fixed_widths
from fastbatch.training.describing import describe
from fastbatch.training.loading import Collating, Loader, PlacingLoader, TrainingDraws, as_it_is, is_stream
from fastbatch.training.measuring import Measurer, Sizes
from fastbatch.training.planning import OPTIONS, Loop
from fastbatch.training.tracking import TrackingLoader

_STREAM_OPTIONS = ["batch_size", "max_tokens", "buffer_size", "seed", "capacity", "too_long", "strategy"]


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def collating(habits: Habits, collate: Collate | None = None) -> Collating:
    """The trainer's collator, or this one, after the removal of unused columns."""
    trainer = habits.trainer
    (wanted, removed), masker = wanted_and_removed(habits), parts_of(trainer.data_collator).masker
    return Collating(collate or trainer.data_collator, wanted, masker, is_seq2seq(trainer.model), removed=removed)


def measurer(habits: Habits, column: Measure, collates: bool) -> Measurer:
    tokenizer: Any = getattr(habits.trainer.processing_class, "tokenizer", habits.trainer.processing_class)
    return Measurer(column, collating(habits), tokenizer if hasattr(tokenizer, "get_vocab") else None, collates)


def loader_options(args: TrainingArguments, training: bool) -> dict[str, Any]:
    names = "num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context"
    options: dict[str, Any] = {name: getattr(args, f"dataloader_{name}", None) for name in names}
    if training:
        options["in_order"] = getattr(args, "dataloader_in_order", True)
        options["worker_init_fn"] = partial(seed_worker, num_workers=options["num_workers"], rank=args.process_index)
    # A generator of its own keeps loading from moving the one that dropout draws on.
    pins = args.dataloader_pin_memory and torch.accelerator.is_available()
    return options | {"pin_memory": pins, "generator": torch.Generator()}


def identity(trainer: Trainer, dataset: Any) -> tuple[object, ...]:
    """A loader is made anew when this changes. Its dataset must be held, so that no id is used again."""
    return id(dataset), None if is_stream(dataset) else len(dataset), version_of(dataset), trainer.data_collator


class TrainingLoader:
    """Stands in for `get_train_dataloader`. `planner` is that of a sampler of the user's.

    Trainer's loop gets `loader`, whose batches are on the CPU and may be in pieces. All others get `for_others`.
    """

    loader: PlacingLoader
    for_others: PlacingLoader
    # None for a stream.
    draws: TrainingDraws | None = None
    # What the batches hold, where that is known.
    parts: list[Part] | None = None
    # A resumed run keeps that of its checkpoint.
    version = PLAN_VERSIONS[-1]
    loop_asks_next = False

    def __init__(
        self, habits: Habits, planner: Planner | None, measurer: Callable[[], Measurer], options: dict[str, Any]
    ) -> None:
        self._habits, self._trainer = habits, habits.trainer
        self._planner, self._measurer, self._options = planner, measurer, options
        self._measured: tuple[tuple[object, ...], list[Sizes]] | None = None
        self._made_for: tuple[object, ...] = ()
        chosen = options if planner is None else vars(planner.spec)
        self.strategy = chosen.get("strategy")
        # Whether a step's gradient rests on the weights of batches that differ in size.
        self.cuts_unevenly = self.strategy == "split" or chosen.get("max_tokens") is not None

    def get_train_dataloader(self) -> Loader:
        self.prepare()
        is_for_loop, self.loop_asks_next = self.loop_asks_next, False
        return self.loader if is_for_loop else self.for_others

    def forget(self) -> None:
        """The next run gets new loaders, and so new workers."""
        self._made_for = ()

    def prepare(self) -> None:
        trainer, args, dataset = self._trainer, self._trainer.args, self._trainer.train_dataset
        if dataset is None:
            raise ValueError("Training needs a train_dataset.")
        # A search for the batch size or other arguments changes these between runs.
        loading = [value for name, value in vars(args).items() if name.startswith("dataloader_")]
        sizes = upstream.batch_size(trainer), args.gradient_accumulation_steps
        if (made_for := (*identity(trainer, dataset), sizes, data_seed(args), loading, self.version)) != self._made_for:
            known = [] if isinstance(dataset, BatchStream) else _STREAM_OPTIONS if is_stream(dataset) else OPTIONS
            if unknown := [name for name in self._options if name not in known]:
                raise TypeError(f"attach has no option {unknown[0]!r} for this dataset. It takes {known}.")
            if isinstance(trainer.data_collator, PackingCollator):
                fit(trainer.data_collator, trainer.model)
            self.loader, self.for_others = self._of_stream(dataset) if is_stream(dataset) else self._planned(dataset)
            self.for_others.device = args.device
            self._made_for, self._dataset = made_for, dataset

    def _with_defaults(self) -> dict[str, Any]:
        """The trainer's seed, and its batch size unless there is a token budget. Both limits shrink as that does."""
        args, batch_size = self._trainer.args, upstream.batch_size(self._trainer)
        options = dict(self._options)
        if args.auto_find_batch_size and batch_size < args.train_batch_size and self.version > 1:
            if self._planner is not None:
                raise ValueError(
                    "Memory ran out, and auto_find_batch_size cannot shrink a sampler's batches. "
                    "Make the sampler's smaller, or give attach options in its place."
                )
            for name in filter(options.get, ("batch_size", "max_tokens")):
                options[name] = max(options[name] * batch_size // args.train_batch_size, 1)
        size = {"batch_size": batch_size} if options.get("max_tokens") is None else {}
        return {"seed": data_seed(args), **size, **options}

    def _of_stream(self, stream: Any) -> tuple[PlacingLoader, PlacingLoader]:
        trainer, args = self._trainer, self._trainer.args
        if self._planner is not None or args.max_steps <= 0:
            raise ValueError("An iterable dataset takes no sampler, and needs max_steps in the training arguments.")
        if not isinstance(stream, BatchStream):
            if self._options.get("max_tokens") is not None or self.strategy not in (None, "uniform"):
                refuse_fixed_widths(trainer.data_collator, self._options.get("max_tokens"))
            options = self._with_defaults() | {"rank": args.process_index, "world_size": args.world_size}
            found = self._measurer()
            column = found.column if self.version == 1 else found.stream_column()
            checked = replace(found.collating, budget=options.get("max_tokens"))
            if options.get("max_tokens") is None and self.version > 1:
                options = {"capacity": checked.capacity} | options
            stream = BatchStream(stream, checked, column=column, **options)
        stream = at_version(stream, self.version, ends_alone=True)
        *ranks, buffer_size = layout_of(stream)
        if ranks != [args.process_index, args.world_size]:
            raise ValueError("The BatchStream is not for this trainer's ranks. Pass its rows as train_dataset instead.")
        if args.process_index == 0:
            tell(f"fastbatch: making batches of the stream, {buffer_size:,} rows at a time")
        self.draws = None
        make = partial(PlacingLoader, stream, batch_size=None, collate_fn=as_it_is)
        for_loop = make if self.version == 1 else partial(TrackingLoader, stream)
        if self.version > 1 and not getattr(args, "dataloader_in_order", True):
            warn("with dataloader_in_order=False, a resumed stream has the same rows, but not in the same order.")
        return for_loop(**loader_options(args, training=True)), make(**loader_options(args, training=True))

    def _planned(self, dataset: Any) -> tuple[PlacingLoader, PlacingLoader]:
        trainer, args, several = self._trainer, self._trainer.args, self._habits.sources()
        if self.strategy == "split" and not getattr(args, "dataloader_in_order", True):
            raise ValueError('strategy="split" needs dataloader_in_order=True, or steps would trade their rows.')
        if several and (self._planner is not None or self.strategy in ("split", "unpadded")):
            raise ValueError(
                'A dict of datasets takes no sampler and no "split". Use strategy="unpadded" with no other option, '
                'or "uniform".'
            )
        # Measuring may take minutes, and does not depend on the batch size.
        measured_for = *identity(trainer, dataset), self.version
        if self._measured is None or self._measured[0] != measured_for:
            self._measured = measured_for, [self._sizes(source_of(own)) for own in (several or {"": dataset}).values()]
        measured, options = self._measured[1], self._with_defaults()
        planners = [self._planner_for(sizes, options) for sizes in measured]
        planner = InterleavedPlanner(planners[0].spec, planners) if several else planners[0]
        self.parts = None if several else measured[0].parts
        steps = planner, args.process_index, args.gradient_accumulation_steps
        self.draws = TrainingDraws(*steps)
        if args.process_index == 0 and self.strategy != "unpadded":
            for name, own, sizes in zip(several or [""], planners, measured, strict=True):
                plan = own.plan(0) if several else self.draws.sampler.plan(0)
                line = describe(own, plan, trainer.data_collator, sizes.parts)
                tell(line.replace(": ", f": {name!r}, ", 1) if several else line)
        checked = replace(collating(self._habits), budget=most_tokens(planner))
        make = partial(checked.loader, ConcatDataset(several.values()) if several else dataset)
        whole = TrainingDraws(*steps, joins=True)
        return make(self.draws, **loader_options(args, training=True)), make(whole, **loader_options(args, True))

    def _planner_for(self, sizes: Sizes, options: dict[str, Any]) -> Planner:
        trainer, args = self._trainer, self._trainer.args
        price = pass_cost(trainer.model, args.device) if self.strategy == "split" and sizes.parts else None
        steps = args.world_size, args.gradient_accumulation_steps, args.dataloader_drop_last
        loop = Loop(trainer.data_collator, *steps, price, self.version)
        if self._planner is not None:
            return loop.adapted(self._planner)
        drops_padding = self.strategy == "unpadded" or parts_of(trainer.data_collator).packer is not None
        return loop.planner(sizes.for_planning(drops_padding), options)

    def _sizes(self, source: RowSource) -> Sizes:
        found = self._measurer()
        found = replace(found, collating=replace(found.collating, budget=math.inf if self.cuts_unevenly else None))
        if self._planner is not None:
            if len(self._planner.sizes) != len(source):
                raise ValueError(
                    f"The sampler has {len(self._planner.sizes):,} rows and trainer.train_dataset has {len(source):,}. "
                    "Build it from fb.lengths_of(trainer.train_dataset)."
                )
            return Sizes(self._planner.sizes, found.stored(source))
        if self.version == 1 and isinstance(found.column, str) and self.strategy != "unpadded":
            with suppress(NoLengths):
                return Sizes(source.sizes(found.column), found.stored(source))
        return found.sizes(source)
