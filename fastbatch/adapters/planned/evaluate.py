"""Evaluating in order of length, and reporting in the dataset's."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput

from fastbatch.adapters.choice import Choice
from fastbatch.adapters.planned.gathering import gathering_any_rows
from fastbatch.adapters.planned.loaders import collation_of, identity, loader_options, measurer_of
from fastbatch.adapters.planned.losses import Loss, loss_of
from fastbatch.adapters.planned.steps import items_argument, to_trainers_device
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.profiles import overridden_method
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.collators.labelling import LABELS
from fastbatch.common.overriding import overridden
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import every
from fastbatch.table.row_source import Collate
from fastbatch.table.sources import source_of
from fastbatch.training.collation import DeviceLoader, is_stream
from fastbatch.training.contents import require_same_rows, sampled_contents
from fastbatch.training.sorted_batches import SortedBatches
from fastbatch.training.tokens import rows_in


class Evaluation:
    """Stands in for the evaluation loaders, and steers the stock `evaluation_loop` over them."""

    def __init__(self, trainer: Trainer, choice: Choice) -> None:
        self._trainer, self._column, self._loss = trainer, choice.column, partial(loss_of, trainer, choice.loss_mean)
        self._stock_loop = trainer.evaluation_loop
        self._stock_eval_loader, self._stock_test_loader = trainer.get_eval_dataloader, trainer.get_test_dataloader
        makers = upstream.MAKES_EVALUATION_SAMPLER, upstream.COUNTS_ITEMS
        self._has_own_eval = overridden_method(trainer, *makers, "get_eval_dataloader")
        self._has_own_test = overridden_method(trainer, *makers, "get_test_dataloader")
        self._loaders: dict[str | None, tuple[tuple[object, ...], object, DeviceLoader]] = {}

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        trainer, name = self._trainer, eval_dataset if isinstance(eval_dataset, str) else None
        held: Any = trainer.eval_dataset
        dataset = held[name] if name else held if eval_dataset is None else eval_dataset
        if dataset is None or self._has_own_eval or self._needs_stock_loader(dataset):
            return self._by_stock(self._stock_eval_loader, eval_dataset)
        # Kept for the next evaluation, which then neither measures rows nor starts persistent workers again.
        made_for = *identity(trainer, dataset), trainer.args.eval_batch_size, self._sorts()
        if name not in self._loaders or self._loaders[name][0] != made_for:
            self._loaders[name] = made_for, dataset, self._loader(dataset)
        return self._loaders[name][2]

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        if self._has_own_test or self._needs_stock_loader(test_dataset):
            return self._by_stock(self._stock_test_loader, test_dataset)
        return self._loader(test_dataset)

    def _by_stock(self, get_loader: Callable[[Any], DataLoader[Any]], dataset: object) -> DataLoader[Any]:
        """Gives the trainer's own loader, of rows and not of packs."""
        trainer = self._trainer
        # A loss that gathers needs dataloader_drop_last in training, which must not cost evaluation any rows.
        drops = trainer.args.dataloader_drop_last and not self._may_gather_rows()
        with overridden(trainer, data_collator=self._collate()), overridden(trainer.args, dataloader_drop_last=drops):
            return get_loader(dataset)

    def _may_gather_rows(self) -> bool:
        """Whether the loss may need equally many rows on all ranks. The user's then has `dataloader_drop_last`."""
        loss, args = self._loss(), self._trainer.args
        return loss.gathers_rows or (loss.has_own_code and args.world_size > 1 and args.dataloader_drop_last)

    def _collate(self) -> Collate:
        collator = self._trainer.data_collator
        return parts_of(collator).unpacked or collator

    def _needs_stock_loader(self, dataset: Any) -> bool:
        """Results can be put back in order only if rows have numbers, and a batch has a line for each."""
        if is_stream(dataset) or self._may_gather_rows():
            return True
        if parts_of(self._trainer.data_collator).padder or len(dataset) < 2:
            return False
        return rows_in(collation_of(self._trainer)([dataset[0], dataset[1]])) != 2

    def _sorts(self) -> bool:
        """Results that are handed over batch by batch cannot be put back in order afterwards."""
        args, loss = self._trainer.args, self._loss()
        joins_batches = args.eval_do_concat_batches and not args.batch_eval_metrics
        return joins_batches and not loss.is_unknown and not loss.batch_dependence

    def _loader(self, dataset: object) -> DeviceLoader:
        args, source = self._trainer.args, source_of(dataset)
        plan = Plan(np.arange(len(source)), every(args.eval_batch_size, len(source)))
        if self._sorts():
            # The order is only for speed, and the collator says what is wrong with a row.
            with suppress(ValueError):
                sizes = measurer_of(self._trainer, self._column, collates=False).sizes(source).for_planning()
                plan = BatchSpec(args.eval_batch_size, strategy="sorted").planner(sizes).plan(0)
        sampler = SortedBatches(plan, args.process_index, args.world_size)
        loader = collation_of(self._trainer, self._collate()).loader(
            dataset, sampler, **loader_options(args, training=False)
        )
        loader.device = args.device
        return loader

    def evaluation_loop(self, dataloader: DataLoader[Any], *arguments: Any, **options: Any) -> EvalLoopOutput:
        trainer, sampler = self._trainer, getattr(dataloader, "batch_sampler", None)
        if not isinstance(sampler, SortedBatches):
            return self._stock_loop(dataloader, *arguments, **options)
        if trainer.args.world_size > 1:
            contents = sampled_contents(source_of(dataloader.dataset))
            # Ranks may have cropped the same rows at random. They then have other lengths, but equal labels.
            labels = {name: contents[name] for name in LABELS if name in contents}
            require_same_rows(labels or contents, "Give every rank the whole dataset to evaluate")
            (sampler.plan,) = broadcast_object_list([sampler.plan])
        run = _EvaluationRun(trainer, sampler, self._loss())
        with (
            overridden(trainer.args, average_tokens_across_devices=False),
            overridden(trainer, **run.stand_ins()),
            overridden(dataloader, device=None),  # Labels are counted before they are moved.
        ):
            output = self._stock_loop(dataloader, *arguments, **options)
        if run.losses and output.metrics is not None:
            prefix = arguments[3] if len(arguments) > 3 else options.get("metric_key_prefix", "eval")
            output.metrics[f"{prefix}_loss"] = run.mean_loss()
        return upstream.with_results(output, run.in_order(output.predictions), run.in_order(output.label_ids))


class _EvaluationRun:
    """One pass of the stock loop, with gathering and the loss done by the plan's row counts."""

    def __init__(self, trainer: Trainer, sampler: SortedBatches, loss: Loss) -> None:
        self._trainer, self._sampler, self._items, self._step = trainer, sampler, loss.items, -1
        self._loss, self._count = loss, 0
        self._stock_step, self._stock_metrics = trainer.prediction_step, trainer.compute_metrics
        # The ranks' (mean loss, items) of each step that had a loss, on the device: to read them is to wait for it.
        self.losses: list[tuple[int, torch.Tensor]] = []

    def _read_losses(self, first: int = 0) -> list[tuple[float, float, int]]:
        """Gives (mean loss, items, rows) for every rank's batches, from that one of the `losses` on."""
        return [
            (mean, items, rows)
            for step, figures in self.losses[first:]
            for (mean, items), rows in zip(figures.tolist(), self._sampler.rows[step], strict=True)
            if rows
        ]

    def stand_ins(self) -> dict[str, object]:
        trainer, gather = self._trainer, self._trainer.accelerator.gather
        return {
            "prediction_step": self._prediction_step,
            "gather_function": lambda results: self._sampler.gathered(self._step, results, gather),
            "compute_metrics": self._stock_metrics and partial(self._compute_metrics, self._stock_metrics),
            upstream.COUNTS_ITEMS: lambda batches, device: items_argument(trainer, batches[0], self._count),
        }

    def _prediction_step(
        self, model: torch.nn.Module, inputs: Any, *arguments: Any, **options: Any
    ) -> tuple[object, ...]:
        self._step += 1
        self._count = self._items.count_labels(inputs)
        items = self._items.count(inputs) if self._items.by_row else self._count
        with gathering_any_rows(self._trainer, self._loss):
            loss, logits, labels = self._stock_step(
                model, to_trainers_device(self._trainer, inputs), *arguments, **options
            )
        if loss is not None:
            mine = torch.stack([loss.float().mean(), loss.new_full((), items, dtype=torch.float32)])[None]
            self.losses.append((self._step, self._trainer.accelerator.gather(mine)))
        return None, logits, labels

    def mean_loss(self) -> float:
        """Gives the mean over all labels or rows. Like Trainer's, it leaves out batches that overflowed."""
        losses = [(mean, items) for mean, items, _ in self._read_losses()]
        if self._trainer.args.logging_nan_inf_filter:
            losses = [(mean, items) for mean, items in losses if math.isfinite(mean)] or losses
        total = sum(items for _, items in losses)
        weighted = sum(mean * (1 if self._items.sums else items) for mean, items in losses if items)
        return weighted / total if total else math.nan

    def in_order(self, results: object) -> Any:
        """Generation may give several sequences a row."""
        generates = getattr(self._trainer.args, "predict_with_generate", False)
        return self._sampler.in_order(results, generates) if self._trainer.args.eval_do_concat_batches else results

    def _compute_metrics(self, stock: Callable[..., object], prediction: Any, **options: object) -> object:
        by_batch = self._trainer.args.batch_eval_metrics
        if "loss" in self._trainer.args.include_for_metrics and self.losses:
            recent = self._read_losses(-1 if by_batch else 0)
            losses = np.repeat([mean for mean, _, _ in recent], [rows for _, _, rows in recent]).astype(np.float32)
            prediction.losses = torch.from_numpy(losses) if by_batch else losses
        if by_batch:
            options["compute_result"] = self._step == len(self._sampler) - 1
        parts = {name: getattr(prediction, name) for name in ("predictions", "label_ids", "inputs", "losses")}
        return stock(type(prediction)(**(parts if by_batch else self.in_order(parts))), **options)
