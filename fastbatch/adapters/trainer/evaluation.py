"""Evaluating in order of length, and reporting in the dataset's."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from torch.utils.data import DataLoader

from fastbatch._core.arguments import Int64s
from fastbatch._core.plans import stream_key
from fastbatch.adapters.trainer.loading import Draw, TrainerCollator, draw_loader, is_stream
from fastbatch.adapters.trainer.models import LossItems, overridden, rows_in
from fastbatch.collators.kinds import parts_of
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import every
from fastbatch.table.source import NoLengths
from fastbatch.table.table import lengths_of
from fastbatch.table.upstream import version_of


class EvaluationDraws:
    """One rank's batches. `rows[step, rank]` is 0 where a rank runs filler, whose results are discarded."""

    def __init__(self, plan: Plan, rank: int, world_size: int) -> None:
        self.plan, self.rank, self._world_size = plan, rank, world_size
        self.rows: Int64s = np.pad(np.diff(plan.offsets), (0, -len(plan) % world_size)).reshape(-1, world_size)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Draw]:
        for batch in range(self.rank, self.rows.size, self._world_size):
            rows = self.plan[batch] if batch < len(self.plan) else self.plan.indices[-1:]
            yield Draw([rows.tolist()], stream_key("eval", batch))


class Evaluation:
    """Stands in for the evaluation loaders, and steers the stock `evaluation_loop` over them."""

    def __init__(
        self, trainer: Any, column: str, may_sort: Callable[[], bool], loss_items: Callable[[], LossItems]
    ) -> None:
        self._loss_items = loss_items
        self._trainer, self._column, self._may_sort = trainer, column, may_sort
        self._stock_loop = trainer.evaluation_loop
        self._stock_eval_loader, self._stock_test_loader = trainer.get_eval_dataloader, trainer.get_test_dataloader
        self._loaders: dict[str | None, tuple[tuple[Any, ...], Any, DataLoader[Any]]] = {}

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        trainer, args = self._trainer, self._trainer.args
        name = eval_dataset if isinstance(eval_dataset, str) else None
        dataset = trainer.eval_dataset[name] if name else trainer.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None or self._needs_stock_loader(dataset):
            return self._stock(self._stock_eval_loader, eval_dataset)
        # Kept for the next evaluation, which then neither measures rows nor starts persistent workers again.
        made_for = (
            id(dataset),
            len(dataset),
            version_of(dataset),
            trainer.data_collator,
            args.eval_batch_size,
            self._keeps_order(),
        )
        if name not in self._loaders or self._loaders[name][0] != made_for:
            self._loaders[name] = made_for, dataset, self._loader(dataset)
        return self._loaders[name][2]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return (
            self._stock(self._stock_test_loader, test_dataset)
            if self._needs_stock_loader(test_dataset)
            else self._loader(test_dataset)
        )

    def _collate(self) -> Any:
        collator = self._trainer.data_collator
        return collator if (packer := parts_of(collator).packer) is None else packer.unpacked

    def _needs_stock_loader(self, dataset: Any) -> bool:
        """Results can be put back in order only if rows have numbers, and a batch has a line for each."""
        collator = self._trainer.data_collator
        if is_stream(dataset) or parts_of(collator).padder or len(dataset) < 2:
            return is_stream(dataset)
        return rows_in(TrainerCollator(self._trainer, collator, rows_are_pruned=False)([dataset[0], dataset[1]])) != 2

    def _stock(self, make_loader: Callable[[Any], Any], dataset: Any) -> Any:
        with overridden(self._trainer, data_collator=self._collate()):
            return make_loader(dataset)

    def _keeps_order(self) -> bool:
        """Results that are handed over batch by batch cannot be put back in order afterwards."""
        args = self._trainer.args
        return bool(args.batch_eval_metrics or not args.eval_do_concat_batches or not self._may_sort())

    def _loader(self, dataset: Any) -> DataLoader[Any]:
        args = self._trainer.args
        try:
            lengths = None if self._keeps_order() else lengths_of(dataset, self._column)
        except NoLengths:
            lengths = None
        if lengths is None:
            plan = Plan(np.arange(len(dataset)), every(args.eval_batch_size, len(dataset)))
        else:
            plan = BatchSpec(args.eval_batch_size, strategy="sorted").planner(lengths).plan(0)
        draws = EvaluationDraws(plan, args.process_index, args.world_size)
        return draw_loader(self._trainer, dataset, draws, self._collate(), training=False)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        trainer, draws = self._trainer, getattr(dataloader, "batch_sampler", None)
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(draws, EvaluationDraws):
            return self._stock_loop(*arguments)
        if trainer.args.world_size > 1:  # Ranks measure other lengths where rows are cropped at random.
            (draws.plan,) = broadcast_object_list([draws.plan])
        run = _Run(trainer, draws, self._loss_items())
        with (
            overridden(trainer.args, average_tokens_across_devices=False),
            overridden(
                trainer,
                prediction_step=run.prediction_step,
                gather_function=run.gather,
                compute_metrics=trainer.compute_metrics and run.compute_metrics,
                _get_num_items_in_batch=run.num_items_in_batch,
            ),
        ):
            output = self._stock_loop(*arguments)
        if run.losses:
            output.metrics[f"{metric_key_prefix}_loss"] = run.mean_loss()
        return output._replace(predictions=run.in_order(output.predictions), label_ids=run.in_order(output.label_ids))


class _Run:
    """One pass of the stock loop, with gathering and the loss done by the plan's row counts."""

    def __init__(self, trainer: Any, draws: EvaluationDraws, items: LossItems) -> None:
        self._trainer, self._draws, self._items = trainer, draws, items
        self._stock_step, self._stock_metrics = trainer.prediction_step, trainer.compute_metrics
        self._step = -1
        self._places = draws.plan.indices.argsort()
        # (mean loss, items, rows) for each batch of every rank.
        self.losses: list[tuple[float, float, int]] = []

    def num_items_in_batch(self, batches: list[Any], device: Any) -> torch.Tensor | None:
        return self._items.argument(batches[0], self._items.count(batches[0]))

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> tuple[None, Any, Any]:
        self._step += 1
        items = self._items.count(inputs)
        loss, logits, labels = self._stock_step(model, inputs, *arguments, **options)
        if loss is not None:
            mine = torch.stack([loss.float().mean(), loss.new_tensor(items, dtype=torch.float32)])[None]
            found = zip(
                self._trainer.accelerator.gather(mine).tolist(), self._draws.rows[self._step].tolist(), strict=True
            )
            self.losses += [(mean, count, rows) for (mean, count), rows in found if rows]
        return None, logits, labels

    def mean_loss(self) -> float:
        total = sum(count for _, count, _ in self.losses)
        weighted = sum(mean * (1 if self._items.sums else count) for mean, count, _ in self.losses if count)
        return weighted / total if total else math.nan

    def gather(self, results: Any) -> Any:
        rows = self._draws.rows[self._step].tolist()

        def from_all_ranks(mine: Any) -> Any:
            if len(rows) == 1 or not isinstance(mine, torch.Tensor):
                return mine
            if not mine.ndim:
                return self._trainer.accelerator.gather(mine)
            # Usually one entry a row, but a model may give any number.
            sizes = self._trainer.accelerator.gather(torch.tensor([len(mine)], device=mine.device)).tolist()
            padded = torch.cat([mine, mine.new_zeros(max(sizes) - len(mine), *mine.shape[1:])])
            parts = self._trainer.accelerator.gather(padded).tensor_split(len(rows))
            return torch.cat([part[:size] for part, size, count in zip(parts, sizes, rows, strict=True) if count])

        return _mapped(results, from_all_ranks)

    def in_order(self, results: Any) -> Any:
        if not self._trainer.args.eval_do_concat_batches:
            return results

        rows, generates = len(self._places), getattr(self._trainer.args, "predict_with_generate", False)

        def reordered(array: Any) -> Any:
            if not isinstance(array, np.ndarray) or not array.ndim or not array.size:
                return array
            # Generation may give several sequences a row. Anything else of another length is not by row.
            by_row = len(array) % rows == 0 if generates else len(array) == rows
            return array.reshape(rows, -1)[self._places].reshape(array.shape) if by_row else array

        return _mapped(results, reordered)

    def compute_metrics(self, prediction: Any, **options: Any) -> Any:
        by_batch = self._trainer.args.batch_eval_metrics
        if "loss" in self._trainer.args.include_for_metrics and self.losses:
            recent = self.losses[-np.count_nonzero(self._draws.rows[self._step]) :] if by_batch else self.losses
            losses = np.repeat([mean for mean, _, _ in recent], [rows for _, _, rows in recent]).astype(np.float32)
            prediction.losses = torch.from_numpy(losses) if by_batch else losses
        if by_batch:
            options["compute_result"] = self._step == len(self._draws) - 1
        parts = {name: getattr(prediction, name) for name in ("predictions", "label_ids", "inputs", "losses")}
        return self._stock_metrics(type(prediction)(**(parts if by_batch else self.in_order(parts))), **options)


def _mapped(results: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(results, Mapping):
        return {name: _mapped(value, change) for name, value in results.items()}
    if isinstance(results, (list, tuple)):
        return type(results)(_mapped(value, change) for value in results)
    return change(results)
