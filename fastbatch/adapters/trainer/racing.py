"""Timing each strategy that applies to a trainer, in turns."""

import gc
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from tqdm.auto import tqdm
from transformers import DataCollatorForLanguageModeling

from fastbatch._core.telling import silenced
from fastbatch.adapters.attach import attach
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.attach import attachment_of
from fastbatch.adapters.trainer.checks import Checks
from fastbatch.adapters.trainer.contender import Contender
from fastbatch.adapters.trainer.twins import idle_optimizer, twin_of, untouched
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.collators.labelling import LABELS, LOSS_MASKS
from fastbatch.models.kinds import shifts_labels, with_head
from fastbatch.models.packing import PackingCollator
from fastbatch.planning.cost import padding_of
from fastbatch.streams.upstream import is_streaming_dataset
from fastbatch.table.media import MEDIA
from fastbatch.table.parts import real_sizes, sampled_rows
from fastbatch.table.sources import source_of
from fastbatch.training.loading import is_stream

STOCK, OUT_OF_MEMORY = "stock", "out of memory"
# As many as `attach` groups at a time.
_ROWS_OF_A_STREAM = 4096
# The first strategies: stock, "unpadded" and "split".
_KEEPING = 3


@dataclass
class Entry:
    """A strategy's figures, which are None if it did not run. `note` then says why."""

    code: str
    tokens_per_second: float | None = None
    padding: float | None = None
    peak_bytes: int | None = None
    stock_gradient: bool | None = None
    note: str = ""


def race(trainer: Trainer, steps: int) -> dict[str, Entry]:
    with untouched(trainer), silenced():
        return _Race(trainer, steps).run()


class _Race:
    def __init__(self, trainer: Trainer, steps: int) -> None:
        self._trainer, self._steps, self._rows = trainer, steps, _rows_of(trainer.train_dataset)
        self._optimizer = idle_optimizer(twin_of(trainer))
        self._entries: dict[str, Entry] = {}
        self._running: dict[str, Contender] = {}
        # Each row's tokens as the collator pads it and without any padding, once a strategy has measured them.
        self._padded = self._real = np.zeros(0)

    def run(self) -> dict[str, Entry]:
        for name, options, capacity in tqdm(self._strategies(), "Warming up", unit=" strategies", delay=1, leave=False):
            self._entries[name] = Entry(_code(options, capacity))
            with self._recording(name):
                self._enter(name, options, capacity)
        # Strategies that keep the stock batches start apart. Otherwise the first would make the others' kernels,
        # where a device cannot keep those of all shapes.
        starts = {name: place % _KEEPING / _KEEPING for place, name in enumerate(self._running)}
        for _ in tqdm(range(self._steps + 1), "Timing", unit=" steps", delay=1, leave=False):
            for name in list(self._running):
                with self._recording(name):
                    self._running[name].time_next(starts[name])
        for name, own in self._running.items():
            entry = self._entries[name]
            entry.tokens_per_second, entry.padding = own.tokens_per_second, own.padding
            entry.peak_bytes = own.peak_bytes
        return self._entries

    def _strategies(self) -> Iterator[tuple[str, dict[str, object] | None, int | None]]:
        """Each with `attach`'s options, and the capacity of a collator that it brings."""
        trainer, size = self._trainer, upstream.batch_size(self._trainer)
        yield STOCK, None, None
        if parts_of(trainer.data_collator).packer is not None:
            yield "packing", {}, None
            return
        yield "unpadded", {"strategy": "unpadded"}, None
        if is_stream(trainer.train_dataset):
            yield "uniform", {}, None
            return
        yield "split", {"strategy": "split"}, None
        yield "uniform", {}, None
        if len(self._padded):
            # A step has about as many real tokens as before, and the longest row fits.
            yield (
                "token budget",
                {"max_tokens": max(round(size * self._padded.mean()), math.ceil(self._padded.max()))},
                None,
            )
            if self._can_pack():
                longest = int(self._padded.max())
                yield "packing", {"batch_size": max(round(size * self._real.mean() / longest), 1)}, longest

    def _can_pack(self) -> bool:
        """Only if the collator is known to make the labels that ours would."""
        collator, rows = self._trainer.data_collator, [row for _, row in sampled_rows(source_of(self._rows))]
        if not shifts_labels(with_head(self._trainer.model)) or not all(map(_is_tokenized_text, rows)):
            return False
        if (padder := parts_of(collator).padder) is not None:
            return padder.settings.is_causal
        if type(collator) is not DataCollatorForLanguageModeling or collator.mlm:
            return False
        # That one overwrites a row's labels, reads no loss mask, and never learns the pad token.
        pad, of_labels = collator.tokenizer.pad_token_id, LOSS_MASKS.union(LABELS)
        return all(of_labels.isdisjoint(row) and pad not in row["input_ids"] for row in rows)

    def _enter(self, name: str, options: dict[str, object] | None, capacity: int | None) -> None:
        twin, entry = twin_of(self._trainer), self._entries[name]
        twin.train_dataset, entry.stock_gradient = self._rows, name in (STOCK, "unpadded")
        if options is not None:
            try:
                if capacity is not None:
                    twin.data_collator = PackingCollator(model=twin.model, capacity=capacity)
                attach(twin, None, column="input_ids", **options)
            except ValueError as refusal:
                entry.stock_gradient, entry.note = None, f"does not apply: {refusal}"
                return
        training, checks = attachment_of(twin)
        if name == "split" and isinstance(checks, Checks):
            entry.stock_gradient = checks.keeps_gradient()
        if name == "uniform" and training is not None and training.draws is not None:
            self._padded = padding_of(twin.data_collator).of_rows(training.draws.planner.sizes)
            self._real = real_sizes(training.parts) if training.parts else self._padded
        self._running[name] = Contender(twin, self._optimizer, self._steps)
        self._running[name].warm_up()

    @contextmanager
    def _recording(self, name: str) -> Iterator[None]:
        """Our warnings become the strategy's note, and so do its errors. The stock trainer's are the user's to see."""
        entry = self._entries[name]
        with warnings.catch_warnings(record=True) as warned:
            warnings.filterwarnings("always", "fastbatch: ")
            try:
                yield
            except Exception as error:
                is_memory = isinstance(error, (MemoryError, torch.OutOfMemoryError)) or should_reduce_batch_size(error)
                if name == STOCK and not is_memory:
                    raise
                entry.note = OUT_OF_MEMORY if is_memory else f"failed: {error!r:.300}"
                self._running.pop(name, None)
                self._trainer.model.zero_grad()
                self._optimizer.zero_grad()
        ours = (str(own.message) for own in warned if str(own.message).startswith("fastbatch: "))
        entry.note = entry.note or next(ours, "").removeprefix("fastbatch: ")
        if entry.note == OUT_OF_MEMORY:
            self._optimizer.state.clear()  # It may be half made.
            gc.collect()
            clear_device_cache()
            for other in list(self._running)[:1]:
                with self._recording(other):
                    self._running[other].warm_up()


def _is_tokenized_text(row: object) -> bool:
    return isinstance(row, Mapping) and "input_ids" in row and row.keys().isdisjoint(MEDIA)


def _rows_of(dataset: object) -> object:
    if dataset is None:
        raise ValueError("compare needs a trainer that has a train_dataset.")
    if is_streaming_dataset(dataset):
        return list(islice(dataset, _ROWS_OF_A_STREAM))
    if is_stream(dataset):
        raise ValueError(
            f"compare would read rows from this {type(dataset).__name__}, and training might then miss them. "
            "Give it a trainer whose train_dataset is a list of a few thousand of the rows."
        )
    return dataset


def _code(options: dict[str, object] | None, capacity: int | None) -> str:
    if options is None:
        return ""
    arguments = "".join(f", {name}={value!r}".replace("'", '"') for name, value in options.items())
    collator = f"trainer.data_collator = fb.PackingCollator(capacity={capacity}); " if capacity else ""
    return f"{collator}fb.attach(trainer{arguments})"
