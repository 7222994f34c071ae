"""Evaluating in order of length, and reporting in the dataset's."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from transformers.trainer_utils import EvalLoopOutput

from fastbatch._core.overriding import overridden
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.checks import Checks
from fastbatch.adapters.trainer.habits import Habits
from fastbatch.adapters.trainer.loaders import collating, identity, loader_options
from fastbatch.adapters.trainer.steps import gathering_any_rows, items_argument, on_device
from fastbatch.adapters.trainer.unpadding import Unpadding
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.table.row_source import Collate
from fastbatch.table.sources import source_of
from fastbatch.training.loading import Loader, is_stream
from fastbatch.training.measuring import Measurer
from fastbatch.training.order import SortedDraws
from fastbatch.training.steps import LossItems, rows_in


class Evaluation:
    """Stands in for the evaluation loaders, and steers the stock `evaluation_loop` over them."""

    def __init__(self, habits: Habits, measurer: Callable[[], Measurer], loss: Checks | Unpadding) -> None:
        self._habits, self._measurer, self._loss = habits, measurer, loss
        self._trainer = trainer = habits.trainer
        self._stock_loop = trainer.evaluation_loop
        self._stock_eval_loader, self._stock_test_loader = trainer.get_eval_dataloader, trainer.get_test_dataloader
        makers = upstream.MAKES_EVALUATION_SAMPLER, upstream.COUNTS_ITEMS
        self._has_own_eval = habits.overridden(*makers, "get_eval_dataloader")
        self._has_own_test = habits.overridden(*makers, "get_test_dataloader")
        self._loaders: dict[str | None, tuple[tuple[object, ...], object, Loader]] = {}

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Loader:
        trainer, name = self._trainer, eval_dataset if isinstance(eval_dataset, str) else None
        own: Any = trainer.eval_dataset
        dataset = own[name] if name else own if eval_dataset is None else eval_dataset
        if dataset is None or self._has_own_eval or self._needs_stock_loader(dataset):
            with overridden(trainer, data_collator=self._collate()):
                return self._stock_eval_loader(eval_dataset)
        # Kept for the next evaluation, which then neither measures rows nor starts persistent workers again.
        made_for = *identity(trainer, dataset), trainer.args.eval_batch_size, self._sorts()
        if name not in self._loaders or self._loaders[name][0] != made_for:
            self._loaders[name] = made_for, dataset, self._loader(dataset)
        return self._loaders[name][2]

    def get_test_dataloader(self, test_dataset: Any) -> Loader:
        if not self._has_own_test and not self._needs_stock_loader(test_dataset):
            return self._loader(test_dataset)
        with overridden(self._trainer, data_collator=self._collate()):
            return self._stock_test_loader(test_dataset)

    def _collate(self) -> Collate:
        collator = self._trainer.data_collator
        return collator if (packer := parts_of(collator).packer) is None else packer.unpacked

    def _needs_stock_loader(self, dataset: Any) -> bool:
        """Results can be put back in order only if rows have numbers, and a batch has a line for each."""
        if is_stream(dataset) or self._loss.found.gathers_rows:
            return True
        if parts_of(self._trainer.data_collator).padder or len(dataset) < 2:
            return False
        return rows_in(collating(self._habits)([dataset[0], dataset[1]])) != 2

    def _sorts(self) -> bool:
        """Results that are handed over batch by batch cannot be put back in order afterwards."""
        args = self._trainer.args
        joins_batches = args.eval_do_concat_batches and not args.batch_eval_metrics
        return joins_batches and self._loss.rows_may_move

    def _loader(self, dataset: object) -> Loader:
        args, source = self._trainer.args, source_of(dataset)
        measurer = self._measurer() if self._sorts() else None
        draws = SortedDraws(source, measurer, args.eval_batch_size, args.process_index, args.world_size)
        loader = collating(self._habits, self._collate()).loader(dataset, draws, **loader_options(args, training=False))
        loader.device = args.device
        return loader

    def evaluation_loop(self, dataloader: Loader, *arguments: Any, **options: Any) -> EvalLoopOutput:
        trainer, draws = self._trainer, getattr(dataloader, "batch_sampler", None)
        if not isinstance(draws, SortedDraws):
            return self._stock_loop(dataloader, *arguments, **options)
        if trainer.args.world_size > 1:  # Ranks measure other lengths where rows are cropped at random.
            (draws.plan,) = broadcast_object_list([draws.plan])
        run = _Run(trainer, draws, self._loss.loss_items())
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


class _Run:
    """One pass of the stock loop, with gathering and the loss done by the plan's row counts."""

    def __init__(self, trainer: Trainer, draws: SortedDraws, items: LossItems) -> None:
        self._trainer, self._draws, self._items, self._step = trainer, draws, items, -1
        self._count = 0
        self._stock_step, self._stock_metrics = trainer.prediction_step, trainer.compute_metrics
        self._losses: list[tuple[float, float, int]] = []
        # The ranks' (mean loss, items) of each step, on the device: to read them is to wait for it.
        self._unread: list[tuple[int, torch.Tensor]] = []

    @property
    def losses(self) -> list[tuple[float, float, int]]:
        """(mean loss, items, rows) for each batch of every rank."""
        for step, figures in self._unread:
            found = zip(figures.tolist(), self._draws.rows[step], strict=True)
            self._losses += [(mean, count, rows) for (mean, count), rows in found if rows]
        self._unread.clear()
        return self._losses

    def stand_ins(self) -> dict[str, object]:
        trainer, gather = self._trainer, self._trainer.accelerator.gather
        return {
            "prediction_step": self._prediction_step,
            "gather_function": lambda results: self._draws.gathered(self._step, results, gather),
            "compute_metrics": self._stock_metrics and partial(self._compute_metrics, self._stock_metrics),
            upstream.COUNTS_ITEMS: lambda batches, device: items_argument(trainer, batches[0], self._count),
        }

    def _prediction_step(
        self, model: torch.nn.Module, inputs: Any, *arguments: Any, **options: Any
    ) -> tuple[object, ...]:
        self._step += 1
        items = self._count = self._items.count(inputs)
        with gathering_any_rows(self._trainer):
            loss, logits, labels = self._stock_step(model, on_device(self._trainer, inputs), *arguments, **options)
        if loss is not None:
            mine = torch.stack([loss.float().mean(), loss.new_full((), items, dtype=torch.float32)])[None]
            self._unread.append((self._step, self._trainer.accelerator.gather(mine)))
        return None, logits, labels

    def mean_loss(self) -> float:
        total = sum(count for _, count, _ in self.losses)
        weighted = sum(mean * (1 if self._items.sums else count) for mean, count, _ in self.losses if count)
        return weighted / total if total else math.nan

    def in_order(self, results: object) -> Any:
        """Generation may give several sequences a row."""
        generates = getattr(self._trainer.args, "predict_with_generate", False)
        return self._draws.in_order(results, generates) if self._trainer.args.eval_do_concat_batches else results

    def _compute_metrics(self, stock: Callable[..., object], prediction: Any, **options: object) -> object:
        by_batch = self._trainer.args.batch_eval_metrics
        if "loss" in self._trainer.args.include_for_metrics and self.losses:
            recent = self.losses[-np.count_nonzero(self._draws.rows[self._step]) :] if by_batch else self.losses
            losses = np.repeat([mean for mean, _, _ in recent], [rows for _, _, rows in recent]).astype(np.float32)
            prediction.losses = torch.from_numpy(losses) if by_batch else losses
        if by_batch:
            options["compute_result"] = self._step == len(self._draws) - 1
        parts = {name: getattr(prediction, name) for name in ("predictions", "label_ids", "inputs", "losses")}
        return stock(type(prediction)(**(parts if by_batch else self.in_order(parts))), **options)
