"""Trainer's loaders, from its arguments. They are kept from accelerate, which would shard them again."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import ConcatDataset
from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker

from fastbatch.adapters.choice import KEEP_BATCHES, Choice
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.columns import wanted_and_removed
from fastbatch.adapters.trainer.profiles import datasets_of, unknown_methods
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.conventions import of_model
from fastbatch.collators.kinds import parts_of
from fastbatch.common.log import log_line
from fastbatch.models.known.kinds import has_head, is_seq2seq
from fastbatch.models.layout.prices import pass_cost
from fastbatch.models.packing.collator import PackingCollator, fit
from fastbatch.planning.planner import PLAN_VERSIONS, InterleavedPlanner, Planner
from fastbatch.samplers.base import PlannedSampler
from fastbatch.streams.batch_stream import BatchStream, at_rank, at_version, layout_of
from fastbatch.table.contents import Contents
from fastbatch.table.lengths import Measure
from fastbatch.table.parts import Part
from fastbatch.table.row_source import Collate, NoLengths, Row, RowSource
from fastbatch.table.sources import source_of
from fastbatch.table.upstream import version_of
from fastbatch.training.batches import PlannedBatches
from fastbatch.training.collation import Collation, DeviceLoader, as_it_is, is_stream
from fastbatch.training.contents import sampled_contents
from fastbatch.training.describe import describe
from fastbatch.training.measure import USUAL_COLUMN, Measurer, Sizes
from fastbatch.training.planning import OPTIONS, LoopSettings, most_tokens, refuse_fixed_widths
from fastbatch.training.stream_loader import StreamLoader

_STREAM_OPTIONS = ["batch_size", "max_tokens", "buffer_size", "seed", "capacity", "too_long", "strategy"]


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def collation_of(trainer: Trainer, collate: Collate | None = None) -> Collation:
    """The trainer's collator, or this one, after the removal of unused columns."""
    (wanted, removed), masker = wanted_and_removed(trainer), parts_of(trainer.data_collator).masker
    collate, known = collate or trainer.data_collator, of_model(trainer.model)
    return Collation(collate, wanted, masker, is_seq2seq(trainer.model), removed=removed, least_sound=known.least_sound)


def fit_packing(collator: PackingCollator, trainer: Trainer) -> None:
    """Adapts the collator to the trainer's model. TRL asks for a router's loss in its calls, and unknown code may."""
    fit(collator, trainer.model, getattr(trainer, "aux_loss_enabled", False) or bool(unknown_methods(trainer)))


def measurer_of(trainer: Trainer, column: Measure, collates: bool) -> Measurer:
    tokenizer: Any = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return Measurer(column, collation_of(trainer), tokenizer if hasattr(tokenizer, "get_vocab") else None, collates)


def _tokens_of_pairs(trainer: Any, row: Row) -> int:
    """A cross-encoder reads a row's first text with each of its others, in one line for each."""
    batch, model = trainer.data_collator([row]), trainer.model
    first, *others = (batch[name][0] for name in row if name in batch and name not in ("label", "dataset_name"))
    pairs = [(first, text) for other in others for text in (other if isinstance(other, list) else [other])]
    tokens: int = model.preprocess(pairs, prompt=batch.get("prompt"))["input_ids"].numel()
    return tokens


def loader_options(args: TrainingArguments, training: bool) -> dict[str, Any]:
    """Batches always come in order, since steps and checkpoints count on their places."""
    names = "num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context"
    options: dict[str, Any] = {name: getattr(args, f"dataloader_{name}", None) for name in names}
    if training:
        options["worker_init_fn"] = partial(seed_worker, num_workers=options["num_workers"], rank=args.process_index)
    # A generator of its own keeps loading from moving the one that dropout draws on.
    pins = args.dataloader_pin_memory and torch.accelerator.is_available()
    return options | {"pin_memory": pins, "generator": torch.Generator()}


def identity(trainer: Trainer, dataset: Any) -> tuple[object, ...]:
    """A loader is made anew when this changes. Its dataset must be held, so that no id is used again."""
    version = hash(tuple(map(id, dataset))) if type(dataset) is list else version_of(dataset)  # It may be shuffled.
    return id(dataset), None if is_stream(dataset) else len(dataset), version, trainer.data_collator


class TrainLoaders:
    """Stands in for `get_train_dataloader`.

    Trainer's loop gets `loader`, whose batches are on the CPU and may be in pieces. All others get `for_others`.
    """

    loader: DeviceLoader
    for_others: DeviceLoader
    # None for a stream.
    batches: PlannedBatches | None = None
    # What they hold, where that is known.
    parts: list[Part] | None = None
    # A resumed run keeps that of its checkpoint.
    version = PLAN_VERSIONS[-1]
    loop_asks_next = False

    def __init__(self, trainer: Trainer, choice: Choice) -> None:
        self._trainer, self.choice, self._planner = trainer, choice, choice.planner
        self._measured: tuple[tuple[object, ...], list[Sizes]] | None = None
        self._made_for: tuple[object, ...] = ()
        self.contents: Contents = {}

    def get_train_dataloader(self) -> DeviceLoader:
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
            self._refuse_unknown_options(dataset)
            if isinstance(trainer.data_collator, PackingCollator):
                fit_packing(trainer.data_collator, trainer)
            self.loader, self.for_others = self._of_stream(dataset) if is_stream(dataset) else self._planned(dataset)
            self.for_others.device = args.device
            self._made_for, self._dataset = made_for, dataset

    def _refuse_unknown_options(self, dataset: object) -> None:
        if self.choice.balance_ranks and is_stream(dataset):
            raise ValueError(f"balance_ranks=True needs rows that can be indexed, and not a stream. {KEEP_BATCHES}")
        known = [] if isinstance(dataset, BatchStream) else _STREAM_OPTIONS if is_stream(dataset) else OPTIONS
        if not self.choice.is_default and (unknown := [name for name in self.choice.options if name not in known]):
            raise TypeError(f"attach has no option {unknown[0]!r} for this dataset. It takes {known}.")

    def _measurer(self, collates: bool = True) -> Measurer:
        trainer, column = self._trainer, self.choice.column
        joins_columns = has_head(trainer.model, "CrossEncoder") and column == USUAL_COLUMN
        if joins_columns and not hasattr(trainer.model, "preprocess"):
            raise ValueError(
                f"Grouping a cross-encoder's rows needs sentence-transformers 5.4 or later. {KEEP_BATCHES}"
            )
        return measurer_of(trainer, partial(_tokens_of_pairs, trainer) if joins_columns else column, collates)

    def _with_defaults(self) -> dict[str, Any]:
        """The trainer's seed, and its batch size unless there is a token budget. Both limits shrink as that does."""
        args, batch_size = self._trainer.args, upstream.batch_size(self._trainer)
        options = dict(self.choice.options)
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

    def _of_stream(self, stream: Any) -> tuple[DeviceLoader, DeviceLoader]:
        trainer, args = self._trainer, self._trainer.args
        if self._planner is not None or args.max_steps <= 0:
            raise ValueError("An iterable dataset takes no sampler, and needs max_steps in the training arguments.")
        if not isinstance(stream, BatchStream):
            if self.choice.options.get("max_tokens") is not None or self.choice.strategy not in (None, "uniform"):
                refuse_fixed_widths(trainer.data_collator, self.choice.options.get("max_tokens"))
            options, measurer = self._with_defaults(), self._measurer()
            column = measurer.column if self.version == 1 else measurer.stream_column()
            checked = replace(measurer.collation, budget=options.get("max_tokens"))
            if options.get("max_tokens") is None and self.version > 1:
                options = {"capacity": checked.capacity} | options
            stream = at_rank(
                BatchStream(stream, checked, column=column, **options), args.process_index, args.world_size
            )
        stream = at_version(stream, self.version, ends_alone=True)
        *ranks, buffer_size = layout_of(stream)
        if ranks != [args.process_index, args.world_size]:
            raise ValueError("The BatchStream is not for this trainer's ranks. Pass its rows as train_dataset instead.")
        if args.process_index == 0:
            log_line(f"fastbatch: making batches of the stream, {buffer_size:,} rows at a time")
        self.batches = None
        make = partial(DeviceLoader, stream, batch_size=None, collate_fn=as_it_is)
        for_loop = make if self.version == 1 else partial(StreamLoader, stream)
        return for_loop(**loader_options(args, training=True)), make(**loader_options(args, training=True))

    def _planned(self, dataset: Any) -> tuple[DeviceLoader, DeviceLoader]:
        trainer, args, several = self._trainer, self._trainer.args, datasets_of(self._trainer)
        if several and (self._planner is not None or self.choice.strategy in ("split", "unpadded")):
            raise ValueError(
                'A dict of datasets takes no sampler, no "split" and no balance_ranks. Use strategy="uniform". '
                f"{KEEP_BATCHES}"
            )
        # Measuring may take minutes, and does not depend on the batch size.
        measured_for = *identity(trainer, dataset), self.version
        if self._measured is None or self._measured[0] != measured_for:
            sources = {name: source_of(part) for name, part in (several or {"": dataset}).items()}
            self._measured = measured_for, [*map(self._sizes, sources.values())]
            self.contents = {
                f"{name}/{column}" if several else column: digest
                for name, source in sources.items()
                for column, digest in sampled_contents(source).items()
            }
        measured, options = self._measured[1], self._with_defaults()
        planners = [self._planner_for(sizes, options) for sizes in measured]
        planner = InterleavedPlanner(planners[0].spec, planners) if several else planners[0]
        self.parts = None if several else measured[0].parts
        rank, accumulated = args.process_index, args.gradient_accumulation_steps
        self.batches = PlannedBatches(PlannedSampler(planner, rank), rank, accumulated)
        if rank == 0 and self.choice.strategy != "unpadded":
            for name, of_dataset, sizes in zip(several or [""], planners, measured, strict=True):
                plan = of_dataset.plan(0) if several else self.batches.sampler.plan(0)
                line = describe(of_dataset, plan, trainer.data_collator, sizes.parts, unpads=self._planner is None)
                log_line(line.replace(": ", f": {name!r}, ", 1) if several else line)
        checked = replace(collation_of(trainer), budget=most_tokens(planner))
        make = partial(checked.loader, ConcatDataset(several.values()) if several else dataset)
        whole = PlannedBatches(PlannedSampler(planner, rank), rank, accumulated, joins=True)
        return make(self.batches, **loader_options(args, training=True)), make(whole, **loader_options(args, True))

    def _planner_for(self, sizes: Sizes, options: dict[str, Any]) -> Planner:
        trainer, args = self._trainer, self._trainer.args
        price = pass_cost(trainer.model, args.device) if self.choice.strategy == "split" and sizes.parts else None
        steps = args.world_size, args.gradient_accumulation_steps, args.dataloader_drop_last
        loop = LoopSettings(trainer.data_collator, *steps, price, self.version)
        if self._planner is not None:
            return loop.adapted(self._planner)
        drops_padding = self.choice.strategy == "unpadded" or parts_of(trainer.data_collator).packer is not None
        dealing = {"balanced": self.choice.balance_ranks} if self.choice.strategy == "unpadded" else {}
        return loop.planner(sizes.for_planning(drops_padding), options | dealing)

    def _sizes(self, source: RowSource) -> Sizes:
        if self.choice.strategy == "unpadded" and self.choice.names_only_unpadding:
            with suppress(NoLengths):  # Stored ids are the real tokens, however the collator pads them.
                return self._measurer(collates=False).sizes(source)
        measurer, budget = self._measurer(), math.inf if self.choice.cuts_unevenly else None
        measurer = replace(measurer, collation=replace(measurer.collation, budget=budget))
        if self._planner is not None:
            if len(self._planner.sizes) != len(source):
                raise ValueError(
                    f"The sampler has {len(self._planner.sizes):,} rows and trainer.train_dataset has {len(source):,}. "
                    "Build it from fb.lengths_of(trainer.train_dataset)."
                )
            return Sizes(self._planner.sizes, measurer.stored(source))
        if self.version == 1 and isinstance(measurer.column, str) and self.choice.strategy != "unpadded":
            with suppress(NoLengths):
                return Sizes(source.sizes(measurer.column), measurer.stored(source))
        return measurer.sizes(source)
