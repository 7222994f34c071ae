"""Trainer's loaders, from its arguments. They are kept from accelerate, which would shard them again."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from transformers.trainer_utils import seed_worker

from fastbatch._core.arguments import Array
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.models.packing import PackingCollator, fit
from fastbatch.planning.planner import Planner
from fastbatch.streams.batch_stream import BatchStream, layout_of
from fastbatch.table.row_source import Collate, Row
from fastbatch.table.sources import source_of
from fastbatch.table.upstream import version_of
from fastbatch.training.agreement import describe, real_lengths, refuse_fixed_widths, tell
from fastbatch.training.loading import Collating, Loader, TrainingDraws, is_stream
from fastbatch.training.planning import OPTIONS, Loop

_STREAM_OPTIONS = ["batch_size", "max_tokens", "buffer_size", "seed"]


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def collating(trainer: Trainer, collate: Collate | None = None) -> Collating:
    """The trainer's collator, or this one, after the removal of unused columns."""
    masker, wanted = parts_of(trainer.data_collator).masker, None
    if trainer.args.remove_unused_columns:
        wanted = frozenset([*upstream.model_columns(trainer), *(["special_tokens_mask"] if masker else [])])
    return Collating(collate or trainer.data_collator, wanted, masker)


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
    # Rows that were padded beforehand are stored longer than "unpadded" takes them to be.
    stored_lengths: Array

    def __init__(self, trainer: Trainer, planner: Planner | None, column: str, options: dict[str, Any]) -> None:
        self._trainer, self._planner, self._column, self._options = trainer, planner, column, options
        self.strategy = options.get("strategy") if planner is None else getattr(planner.spec, "strategy", None)
        self._made_for: tuple[object, ...] = ()

    def get_train_dataloader(self) -> Loader:
        trainer, args, dataset = self._trainer, self._trainer.args, self._trainer.train_dataset
        if dataset is None:
            raise ValueError("Training needs a train_dataset.")
        # A search for the batch size or other arguments changes these between runs.
        loading = [value for name, value in vars(args).items() if name.startswith("dataloader_")]
        sizes = upstream.batch_size(trainer), args.gradient_accumulation_steps
        if (made_for := (*identity(trainer, dataset), sizes, data_seed(args), loading)) != self._made_for:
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
            stream = BatchStream(stream, collating(trainer), column=self._column, **options)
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
        loop = Loop(trainer.data_collator, args.world_size, args.gradient_accumulation_steps, args.dataloader_drop_last)
        if self._planner is None:
            stored = self.stored_lengths = source.sizes(self._column)
            lengths = real_lengths(source, self._column, stored) if self.strategy == "unpadded" else stored
            planner = loop.planner(lengths, self._with_defaults())
        elif len(self._planner.sizes) == len(source):
            planner, self.stored_lengths = loop.adapted(self._planner), self._planner.sizes
        else:
            raise ValueError(
                f"The sampler has {len(self._planner.sizes):,} rows and trainer.train_dataset has {len(source):,}. "
                "Build it from fb.lengths_of(trainer.train_dataset)."
            )
        self.draws = TrainingDraws(planner, args.process_index, loop.accumulated)
        loader = collating(trainer).loader(dataset, self.draws, **loader_options(args, training=True))
        if args.process_index == 0 and self.strategy != "unpadded":
            tell(describe(planner, self.draws.sampler.plan(0), trainer.data_collator))
        return loader


def _as_it_is(batch: Row) -> Row:
    return batch
