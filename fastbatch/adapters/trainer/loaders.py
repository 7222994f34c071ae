"""Trainer's loaders, from its arguments. They are kept from accelerate, which would shard them again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker

from fastbatch._core.telling import tell
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.models.kinds import is_seq2seq
from fastbatch.models.packing import PackingCollator, fit
from fastbatch.models.pass_cost import pass_cost
from fastbatch.planning.planner import Planner
from fastbatch.planning.spec import PLAN_VERSIONS
from fastbatch.streams.batch_stream import BatchStream, at_version, layout_of
from fastbatch.table.lengths import Measure
from fastbatch.table.parts import Part
from fastbatch.table.row_source import Collate, NoLengths, Row, RowSource
from fastbatch.table.sources import source_of
from fastbatch.table.upstream import version_of
from fastbatch.training.agreement import most_tokens, refuse_fixed_widths
from fastbatch.training.describing import describe
from fastbatch.training.loading import Collating, Loader, TrainingDraws, is_stream
from fastbatch.training.measuring import Measurer, Sizes
from fastbatch.training.planning import OPTIONS, Loop

_STREAM_OPTIONS = ["batch_size", "max_tokens", "buffer_size", "seed"]


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def collating(trainer: Trainer, collate: Collate | None = None) -> Collating:
    """The trainer's collator, or this one, after the removal of unused columns."""
    masker, wanted = parts_of(trainer.data_collator).masker, None
    if trainer.args.remove_unused_columns:
        wanted = frozenset([*upstream.model_columns(trainer), *(["special_tokens_mask"] if masker else [])])
    return Collating(collate or trainer.data_collator, wanted, masker, is_seq2seq(trainer.model))


def measurer(trainer: Trainer, column: Measure, reads_raw_rows: bool) -> Measurer:
    tokenizer: Any = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return Measurer(column, collating(trainer), tokenizer if hasattr(tokenizer, "get_vocab") else None, reads_raw_rows)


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
    """Stands in for `get_train_dataloader`. `planner` is that of a sampler of the user's."""

    loader: Loader
    # None for a stream.
    draws: TrainingDraws | None = None
    # What the batches hold, where that is known.
    parts: list[Part] | None = None
    # A resumed run keeps that of its checkpoint.
    version = PLAN_VERSIONS[-1]

    def __init__(
        self, trainer: Trainer, planner: Planner | None, measurer: Callable[[], Measurer], options: dict[str, Any]
    ) -> None:
        self._trainer, self._planner, self._measurer, self._options = trainer, planner, measurer, options
        self._measured: tuple[tuple[object, ...], Sizes] | None = None
        self.strategy = options.get("strategy") if planner is None else getattr(planner.spec, "strategy", None)
        self._made_for: tuple[object, ...] = ()

    def get_train_dataloader(self) -> Loader:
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
            self.loader = self._stream_loader(dataset) if is_stream(dataset) else self._planned_loader(dataset)
            self._made_for, self._dataset = made_for, dataset
        return self.loader

    def _with_defaults(self) -> dict[str, Any]:
        """The trainer's seed, and its batch size unless there is a token budget."""
        size = {"batch_size": upstream.batch_size(self._trainer)} if self._options.get("max_tokens") is None else {}
        return {"seed": data_seed(self._trainer.args), **size, **self._options}

    def _stream_loader(self, stream: Any) -> Loader:
        trainer, args = self._trainer, self._trainer.args
        if self._planner is not None or args.max_steps <= 0:
            raise ValueError("An iterable dataset takes no sampler, and needs max_steps in the training arguments.")
        if not isinstance(stream, BatchStream):
            refuse_fixed_widths(trainer.data_collator, self._options.get("max_tokens"))
            options = self._with_defaults() | {"rank": args.process_index, "world_size": args.world_size}
            found = self._measurer()
            column = found.column if self.version == 1 else found.stream_column()
            stream = BatchStream(
                stream, replace(found.collating, budget=options.get("max_tokens")), column=column, **options
            )
        stream = at_version(stream, self.version)
        *ranks, buffer_size = layout_of(stream)
        if ranks != [args.process_index, args.world_size]:
            raise ValueError("The BatchStream is not for this trainer's ranks. Pass its rows as train_dataset instead.")
        if args.process_index == 0:
            tell(f"fastbatch: grouping the stream by length, {buffer_size:,} rows at a time")
        self.draws = None
        return DataLoader(stream, batch_size=None, collate_fn=_as_it_is, **loader_options(args, training=True))

    def _planned_loader(self, dataset: Any) -> Loader:
        trainer, args, source = self._trainer, self._trainer.args, source_of(dataset)
        if self.strategy == "split" and not getattr(args, "dataloader_in_order", True):
            raise ValueError('strategy="split" needs dataloader_in_order=True, or steps would trade their rows.')
        if self._planner is not None and len(self._planner.sizes) != len(source):
            raise ValueError(
                f"The sampler has {len(self._planner.sizes):,} rows and trainer.train_dataset has {len(source):,}. "
                "Build it from fb.lengths_of(trainer.train_dataset)."
            )
        # Measuring may take minutes, and does not depend on the batch size.
        measured_for = *identity(trainer, dataset), self.version
        if self._measured is None or self._measured[0] != measured_for:
            self._measured = measured_for, self._sizes(source)
        sizes = self._measured[1]
        self.parts = sizes.parts
        price = pass_cost(trainer.model, args.device) if self.strategy == "split" and sizes.parts else None
        steps = args.world_size, args.gradient_accumulation_steps, args.dataloader_drop_last
        loop = Loop(trainer.data_collator, *steps, price, self.version)
        if self._planner is None:
            drops_padding = self.strategy == "unpadded" or parts_of(trainer.data_collator).packer is not None
            planner = loop.planner(sizes.for_planning(drops_padding), self._with_defaults())
        else:
            planner = loop.adapted(self._planner)
        self.draws = TrainingDraws(planner, args.process_index, loop.accumulated)
        checked = replace(collating(trainer), budget=most_tokens(planner))
        loader = checked.loader(dataset, self.draws, **loader_options(args, training=True))
        if args.process_index == 0 and self.strategy != "unpadded":
            tell(describe(planner, self.draws.sampler.plan(0), trainer.data_collator, self.parts))
        return loader

    def _sizes(self, source: RowSource) -> Sizes:
        found = self._measurer()
        if self._planner is not None:
            return Sizes(self._planner.sizes, found.stored(source))
        if self.version == 1 and isinstance(found.column, str) and self.strategy != "unpadded":
            with suppress(NoLengths):
                return Sizes(source.sizes(found.column), found.stored(source))
        return found.sizes(source)


def _as_it_is(batch: Row) -> Row:
    return batch
