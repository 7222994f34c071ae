"""Training a copy of a trainer under each strategy that applies. Some show only once another has run."""

import math
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from transformers import DataCollatorForLanguageModeling

from fastbatch.adapters.attach import attach
from fastbatch.adapters.choice import KEEP_BATCHES
from fastbatch.adapters.planned.resume import Resuming
from fastbatch.adapters.trainer.unpad import unpadding_of
from fastbatch.collators.kinds import parts_of
from fastbatch.collators.labelling import LABELS, LOSS_MASKS
from fastbatch.comparing.copies import dataset_for_trials, trial_copy
from fastbatch.comparing.meter import Meter
from fastbatch.models.known.kinds import has_compiled_parts, shifts_labels, with_head
from fastbatch.models.packing.collator import PackingCollator
from fastbatch.planning.cost import padding_of
from fastbatch.reporting.advice import attach_line
from fastbatch.table.media import MEDIA
from fastbatch.table.parts import real_sizes, sampled_rows
from fastbatch.table.sources import source_of
from fastbatch.training.collation import is_stream

_FIGURES = "tokens_per_second", "padding", "shared", "peak_bytes", "new_shapes_seconds", "distance", "stock_gradient"
# In full precision a gradient within this distance counts as the stock one. TF32 alone gives about half as much.
_SAME = 2e-3


class Row(NamedTuple):
    """A row of the table: `attach`'s options, or None for the stock trainer, and the capacity of its own collator."""

    name: str
    options: dict[str, Any] | None = None
    capacity: int | None = None

    @property
    def code(self) -> str:
        collator = f"trainer.data_collator = fb.PackingCollator(capacity={self.capacity}); " if self.capacity else ""
        return "" if self.options is None else collator + attach_line(self.options)


STOCK = Row("stock")


class Race:
    def __init__(self, trainer: Any, steps: int) -> None:
        self._trainer, self._dataset, self._steps = trainer, dataset_for_trials(trainer), steps
        self._stock, self._limit, self.is_compiled = list[torch.Tensor](), _SAME, False
        self.half_precision_distance: float | None = None

    def run(self) -> dict[str, dict[str, Any]]:
        """Our warnings become a row's note, and so do its errors. The stock trainer's are the user's to see."""
        entries, waiting = dict[str, dict[str, Any]](), _first_rows(self._trainer)
        while waiting:
            row = waiting.pop(0)
            entry = entries[row.name] = {"code": row.code, **dict.fromkeys(_FIGURES)}
            with warnings.catch_warnings(record=True) as warned:
                warnings.filterwarnings("always", "fastbatch: ")
                try:
                    waiting[:0] = self._measure(row, entry)
                except Exception as error:
                    is_memory = isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)
                    if row is STOCK and not is_memory:
                        raise
                    outcome = "does not apply" if KEEP_BATCHES in str(error) else f"failed: {type(error).__name__}"
                    entry["note"] = "out of memory" if is_memory else f"{outcome}: {error!s:.400}"
            ours = (str(x.message) for x in warned if str(x.message).startswith("fastbatch: "))
            entry.setdefault("note", next(ours, "").removeprefix("fastbatch: "))
        return entries

    def _train(self, row: Row, steps: int, dataset: Any, precision: Any = None) -> Meter:
        with trial_copy(self._trainer, steps, is_stock=row is STOCK) as copied:
            copied.train_dataset = dataset
            if row.capacity is not None:
                copied.data_collator = PackingCollator(model=copied.model, capacity=row.capacity)
            if row.options is not None:
                attach(copied, **row.options)
            if precision is not None:
                copied.accelerator.native_amp, copied.accelerator.scaler = False, None
                copied.compute_loss_context_manager = precision
            try:
                return Meter(copied).run()
            finally:
                if has_compiled_parts(copied.model_wrapped):
                    self.is_compiled = True
                    torch.compiler.reset()  # Other rows, and the user's own run, would share its graphs and limits.

    def _measure(self, row: Row, entry: dict[str, Any]) -> list[Row]:
        """Fills the row's entry, and gives the rows that follow from it."""
        meter = self._train(row, self._steps + 2, self._dataset)
        entry |= meter.figures(self._steps)
        gradient, batches, following = meter.gradient, meter.first_batches, _rows_after(row, meter, self._trainer)
        cut = self._most_cut(meter) if row.name == "split" and self._stock else None
        del meter  # Its optimizer's state would take the memory of the runs below.
        if row is STOCK:
            self._stock = gradient
            self._measure_rounding(batches, entry)
        if self._stock:
            pair = [gradient, self._stock] if cut is None else [self._train(x, 1, cut).gradient for x in (row, STOCK)]
            if (distance := _distance(*pair)) is not None:
                is_unproven = row.name == "forced" and distance <= self._limit
                entry.update(distance=distance, stock_gradient=None if is_unproven else distance <= self._limit)
        return following

    def _most_cut(self, meter: Meter) -> Any:
        """Gives the rows of the step that "split" cuts most. Its steps are random, but not the stock trainer's."""
        planner, rows = _loaders_of(meter.trainer).batches.planner, self._dataset
        pieces = planner.step_pieces(plan := planner.plan(0))
        chosen = np.concatenate(plan[int(pieces[: pieces.argmax()].sum()) :][: pieces.max()]).tolist()
        return rows.select(chosen) if hasattr(rows, "with_format") else torch.utils.data.Subset(rows, chosen)

    def _measure_rounding(self, batches: object, entry: dict[str, Any]) -> None:
        """Makes the first step in another precision. Weights that are stored in one half type take the other."""
        trainer, dtypes = self._trainer, {weight.dtype for weight in self._trainer.model.parameters()}
        is_mixed = trainer.accelerator.native_amp or getattr(trainer, "use_cpu_amp", False)
        is_stored = not dtypes.isdisjoint({torch.bfloat16, torch.float16})
        dtype = torch.float16 if torch.bfloat16 in dtypes else torch.bfloat16
        other = nullcontext if is_mixed and not is_stored else partial(torch.autocast, trainer.args.device.type, dtype)
        with suppress(RuntimeError, ValueError, TypeError):  # A model, or a device, may have no other precision.
            again = self._train(STOCK, 1, self._dataset, other)
            if again.first_batches != batches:
                self._stock, entry["note"] = [], "two runs got other batches, so no gradients can be compared."
                return
            self.half_precision_distance = _distance(again.gradient, self._stock)
        if is_mixed or is_stored:  # Two roundings are at most three times as far apart as one is from the truth.
            self._limit = max(3 * self.half_precision_distance, _SAME) if self.half_precision_distance else 0.05


def _distance(gradient: list[torch.Tensor], stock: list[torch.Tensor]) -> float | None:
    """Gives the norm of their difference as a share of the stock one's. None if that is zero, or after an overflow."""
    difference = sum(float((x.float() - y.float()).norm()) ** 2 for x, y in zip(gradient, stock, strict=True))
    norm = sum(float(part.float().norm()) ** 2 for part in stock)
    return math.sqrt(difference / norm) if norm and math.isfinite(difference + norm) else None


def _first_rows(trainer: Any) -> list[Row]:
    if parts_of(trainer.data_collator).packer is not None:
        return [STOCK, Row("packing", {})]
    planned = ["uniform"] if is_stream(trainer.train_dataset) else ["split", "uniform"]
    return [STOCK, Row("unpadded", {}), *(Row(name, {"strategy": name}) for name in planned)]


def _rows_after(row: Row, meter: Meter, trainer: Any) -> list[Row]:
    """Gives the rows that this one's run shows to apply."""
    if row.name == "uniform" and not is_stream(trainer.train_dataset):
        return _by_tokens(meter.trainer)
    unpadding = unpadding_of(meter.trainer) if row.name == "unpadded" else None
    return [Row(*further) for further in unpadding.log.further_options().items()] if unpadding else []


def _loaders_of(trainer: Any) -> Any:
    return next(x.loaders for x in trainer.callback_handler.callbacks if isinstance(x, Resuming))


def _by_tokens(trainer: Any) -> list[Row]:
    """Gives a budget and packs whose steps have about as many real tokens as before, and fit the longest row."""
    loaders, size = _loaders_of(trainer), trainer.args.train_batch_size
    padded = padding_of(trainer.data_collator).of_rows(loaders.batches.planner.sizes)
    real, longest = real_sizes(loaders.parts) if loaders.parts else padded, math.ceil(padded.max())
    budget = Row("token budget", {"max_tokens": max(round(size * padded.mean()), longest)})
    packs = Row("packing", {"batch_size": max(round(size * real.mean() / longest), 1)}, longest)
    return [budget, packs] if _can_pack(trainer) else [budget]


def _can_pack(trainer: Any) -> bool:
    """Whether the collator is known to make the labels that ours would."""
    if not shifts_labels(with_head(trainer.model)):
        return False
    collator, rows = trainer.data_collator, [row for _, row in sampled_rows(source_of(trainer.train_dataset))]
    if not all(isinstance(row, Mapping) and "input_ids" in row and row.keys().isdisjoint(MEDIA) for row in rows):
        return False
    if (padder := parts_of(collator).padder) is not None:
        return padder.settings.is_causal
    if type(collator) is not DataCollatorForLanguageModeling or collator.mlm:
        return False
    # That one overwrites a row's labels, reads no loss mask, and never learns the pad token.
    pad, of_labels = collator.tokenizer.pad_token_id, LOSS_MASKS.union(LABELS)
    return all(of_labels.isdisjoint(row) and pad not in row["input_ids"] for row in rows)
