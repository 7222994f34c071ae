"""Timing each strategy that applies to a trainer, in turns."""

import gc
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch.utils.data import Subset
from tqdm.auto import tqdm
from transformers import DataCollatorForLanguageModeling

from fastbatch.adapters.attach import attach
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.collators.labelling import LABELS, LOSS_MASKS
from fastbatch.common.log import silenced
from fastbatch.comparing.copies import copy_of, idle_optimizer, trainer_restored
from fastbatch.comparing.distance import Gradient, distance, rounding_limit
from fastbatch.comparing.new_shapes import Shape
from fastbatch.comparing.stepping import Stepper
from fastbatch.comparing.strategy_run import StrategyRun
from fastbatch.models.known.kinds import shifts_labels, with_head
from fastbatch.models.packing.collator import PackingCollator
from fastbatch.planning.cost import padding_of
from fastbatch.planning.steps import SplitPlanner
from fastbatch.streams.upstream import is_streaming_dataset
from fastbatch.table.media import MEDIA
from fastbatch.table.parts import real_sizes, sampled_rows
from fastbatch.table.sources import source_of
from fastbatch.training.collation import is_stream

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
    # The share of the real tokens that it does not compute, because they repeat a prefix.
    shared: float | None = None
    peak_bytes: int | None = None
    # For the whole run. They are part of the speed.
    new_shapes_seconds: float | None = None
    # Of its gradient from the stock one, and whether rounding explains that.
    distance: float | None = None
    stock_gradient: bool | None = None
    note: str = ""


class Results(NamedTuple):
    entries: dict[str, Entry]
    # The distance that half precision alone gives.
    half_precision: float | None
    is_compiled: bool


def race(trainer: Trainer, steps: int) -> Results:
    with trainer_restored(trainer), silenced():
        running = _Race(trainer, steps)
        try:
            return Results(running.run(), running.half_precision_distance, running.is_compiled)
        finally:
            if running.is_compiled:
                torch.compiler.reset()  # Our graphs would count against the limit of the user's own run.


class _Race:
    def __init__(self, trainer: Trainer, steps: int) -> None:
        self._trainer, self._steps, self._rows = trainer, steps, _rows_of(trainer.train_dataset)
        self._optimizer = idle_optimizer(copy_of(trainer))
        self._entries: dict[str, Entry] = {}
        self._running: dict[str, StrategyRun] = {}
        # Each row's tokens as the collator pads it and without any padding, once a strategy has measured them.
        self._padded = self._real = np.zeros(0)
        self.half_precision_distance: float | None = None
        self.is_compiled = False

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
        paid: dict[Shape, float] = {}
        for name, run in self._running.items():
            entry = self._entries[name]
            entry.new_shapes_seconds = run.seconds_for_new_shapes(paid)
            entry.tokens_per_second = run.tokens_per_second(entry.new_shapes_seconds)
            entry.padding, entry.shared, entry.peak_bytes = run.padding, run.shared, run.peak_bytes
        if STOCK in self._running:
            self._measure_distances(self._running[STOCK])
        return self._entries

    def _measure_distances(self, stock: StrategyRun) -> None:
        step, stepper = stock.typical_step, stock.stepper
        expected = stepper.gradient_of(step)
        with suppress(RuntimeError, ValueError, TypeError):  # A model, or a device, may have no other precision.
            self.half_precision_distance = distance(stepper.gradient_of(step, in_other_precision=True), expected)
        limit = rounding_limit(stepper.is_half, self.half_precision_distance)
        for name, run in self._running.items():
            entry = self._entries[name]
            with suppress(torch.OutOfMemoryError):
                entry.distance = self._distance_of(run, step, expected)
            entry.stock_gradient = None if entry.distance is None else entry.distance <= limit

    def _distance_of(self, run: StrategyRun, stock_step: list[object], expected: Gradient) -> float | None:
        if (loaders := run.stepper.loaders) is None:  # It has the stock batches.
            return distance(run.stepper.gradient_of(stock_step), expected)
        if loaders.batches is not None and isinstance(planner := loaders.batches.planner, SplitPlanner):
            return self._distance_of_split(planner, loaders.choice.options)
        return distance(run.stepper.gradient_of(run.typical_step), expected)

    def _distance_of_split(self, planner: SplitPlanner, options: dict[str, object]) -> float | None:
        """Its steps are random rows, like the stock trainer's. Both are given those of the one that it cuts most."""
        plan, rows = planner.plan(0), cast(Any, self._rows)
        pieces = planner.step_pieces(plan)
        first = int(pieces[: pieces.argmax()].sum())
        chosen = np.concatenate(plan[first : first + pieces.max()]).tolist()
        rows, gradients = rows.select(chosen) if hasattr(rows, "with_format") else Subset(rows, chosen), []
        for given in (options, None):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fastbatch: ")
                stepper = Stepper(self._attached_copy(rows, given), self._optimizer)
            gradients.append(stepper.gradient_of(next(stepper.epoch()[0])))
        return distance(*gradients)

    def _strategies(self) -> Iterator[tuple[str, dict[str, object] | None, int | None]]:
        """Each with `attach`'s options, and the capacity of a collator that it brings."""
        trainer, size = self._trainer, upstream.batch_size(self._trainer)
        yield STOCK, None, None
        if parts_of(trainer.data_collator).packer is not None:
            yield "packing", {}, None
            return
        yield "unpadded", {}, None
        if is_stream(trainer.train_dataset):
            yield "uniform", {"strategy": "uniform"}, None
            return
        yield "split", {"strategy": "split"}, None
        yield "uniform", {"strategy": "uniform"}, None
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

    def _attached_copy(self, rows: object, options: dict[str, Any] | None, capacity: int | None = None) -> Trainer:
        copied = copy_of(self._trainer)
        copied.train_dataset = rows
        if capacity is not None:
            copied.data_collator = PackingCollator(model=copied.model, capacity=capacity)
        if options is not None:
            attach(copied, **options)
        return copied

    def _enter(self, name: str, options: dict[str, object] | None, capacity: int | None) -> None:
        try:
            copied = self._attached_copy(self._rows, options, capacity)
        except ValueError as refusal:
            if name == STOCK:
                raise
            self._entries[name].note = f"does not apply: {refusal}"
            return
        stepper = Stepper(copied, self._optimizer)
        if name == "uniform" and (loaders := stepper.loaders) is not None and loaders.batches is not None:
            self._padded = padding_of(copied.data_collator).of_rows(loaders.batches.planner.sizes)
            self._real = real_sizes(loaders.parts) if loaders.parts else self._padded
        if stepper.is_compiled and not self.is_compiled:
            self.is_compiled = True
            stepper.start_compiler()
        run = self._running[name] = StrategyRun(stepper, self._steps)
        run.warm_up()
        for _ in range(self._steps + 1 if stepper.is_compiled else 0):  # The next strategy clears its graphs.
            run.time_next(0)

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
        ours = (str(warning.message) for warning in warned if str(warning.message).startswith("fastbatch: "))
        entry.note = entry.note or next(ours, "").removeprefix("fastbatch: ")
        if entry.note == OUT_OF_MEMORY:
            self._optimizer.state.clear()  # It may be half made.
            gc.collect()
            clear_device_cache()
            for other in [] if self.is_compiled else list(self._running)[:1]:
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
