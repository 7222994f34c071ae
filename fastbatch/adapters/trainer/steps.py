"""Running Trainer's steps with each batch's weight."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, cast

import torch

from fastbatch._core.overriding import overridden
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.models.kinds import has_head, is_sharded, shifts_labels, with_head
from fastbatch.training.placing import Item, with_tensors
from fastbatch.training.ranks import uneven_parts
from fastbatch.training.steps import LossItems, Share, StepWeights, gradients_for


def loss_items(trainer: Trainer, by_rows: bool = False) -> LossItems:
    model = with_head(trainer.model)
    is_ctc = has_head(model, "ForCTC")
    return LossItems(shifts_labels(model), by_rows or is_ctc, is_ctc and model.config.ctc_loss_reduction == "sum")


def on_device(trainer: Trainer, batch: Item) -> Item:
    """As accelerate's loaders move it."""
    device, waits = trainer.args.device, not trainer.accelerator.non_blocking
    if device.type == "cpu":
        return batch
    return with_tensors(batch, lambda tensor: tensor.to(device, non_blocking=not waits))


def gathering_any_rows(trainer: Trainer) -> AbstractContextManager[None]:
    """A loss may gather a value for each row, as TRL's do for their logs, and our ranks may differ in their rows."""
    stock = trainer.accelerator.gather

    def gathered(mine: torch.Tensor) -> torch.Tensor:
        return torch.cat(uneven_parts(mine, stock)) if mine.ndim else cast(torch.Tensor, stock(mine))

    if trainer.args.world_size == 1:
        return nullcontext()
    return overridden(trainer.accelerator, gather=partial(with_tensors, change=gathered))


def items_argument(trainer: Trainer, batch: Mapping[str, object], count: int) -> torch.Tensor | None:
    """`num_items_in_batch`, for a model that takes it or a loss of the user's.

    It is the batch's own count, so the loss is the batch's mean whether or not it divides by this.
    """
    has_function = trainer.compute_loss_func is not None
    own_loss = has_function or not type(trainer).compute_loss.__module__.startswith("transformers.")
    # DataParallel cannot scatter one number to a model.
    wanted = (trainer.args.n_gpu <= 1 or has_function) if trainer.model_accepts_loss_kwargs else own_loss
    return torch.full((), max(count, 1), device=trainer.args.device) if wanted and "labels" in batch else None


class WeightedSteps:
    """Stands in for `get_batch_samples` and `training_step`.

    Each micro-batch's loss is made its own mean, and is then weighted by its share of the step. That
    holds for any model, `compute_loss` or `compute_loss_func`, whatever it does with `num_items_in_batch`.
    """

    def __init__(self, trainer: Trainer, items: Callable[[], LossItems]) -> None:
        self._trainer, self._items, self._stock_step = trainer, items, trainer.training_step
        self.weights = StepWeights(trainer.accelerator.gather if trainer.args.world_size > 1 else None)
        self._waiting: deque[list[Share]] = deque()
        # The losses of this step's earlier draws.
        self._reported: list[torch.Tensor] = []

    def get_batch_samples(
        self, epoch_iterator: Iterator[object], num_batches: int, device: torch.device
    ) -> tuple[list[object], None]:
        self._waiting = deque(self.weights.weigh(islice(epoch_iterator, num_batches), self._items(), device))
        self._reported.clear()
        return [self._counted(draw) for draw in self._waiting], None

    def _counted(self, draw: list[Share]) -> object:
        """What Trainer counts tokens and operations on. A packed batch's mask, if any, is one over pairs."""
        first = draw[0].batch
        if not isinstance(first, Mapping) or (len(draw) == 1 and getattr(first, "row_lengths", None) is None):
            return first if len(draw) == 1 else {}
        names = getattr(self._trainer.model, "main_input_name", "input_ids"), "attention_mask"
        tensors = [name for name in names if isinstance(first.get(name), torch.Tensor)]
        if getattr(first, "row_lengths", None) is None:
            return {name: torch.cat([share.batch[name].flatten() for share in draw]) for name in tensors}
        real = sum(int(share.batch.row_lengths.sum()) for share in draw)
        ids = torch.cat([share.batch["input_ids"].flatten() for share in draw])
        return {"input_ids": ids, "attention_mask": torch.arange(len(ids)) < real}

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: int | None = None) -> torch.Tensor:
        if not self._waiting:
            return self._stock_step(model, inputs, num_items_in_batch)
        trainer, accelerator = self._trainer, self._trainer.accelerator
        *others, last = self._waiting.popleft()
        losses, syncing = [], accelerator.gradient_state.sync_gradients
        for share in others:
            upstream.set_syncing(trainer, False)
            with accelerator.no_sync(model) if self._may_put_off_sync(model) else nullcontext():
                losses.append(self._train_on(model, share))
            upstream.set_syncing(trainer, syncing)
        loss = sum(losses, self._train_on(model, last))
        if trainer.args.world_size == 1:
            return loss
        if self._waiting:
            self._reported.append(loss)
            return loss
        # Trainer's closing figure is one rank's, whose share may always be small. Here the ranks have just met anyway.
        mean: torch.Tensor = accelerator.reduce(sum(self._reported, loss), "mean")
        return mean - sum(self._reported)

    def _may_put_off_sync(self, model: torch.nn.Module) -> bool:
        """A sharded model would hold its whole gradient meanwhile, and DDP's static graph fails an assertion."""
        trainer = self._trainer
        each_batch = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        is_static = getattr(model, "static_graph", False)
        return not (each_batch or is_static or trainer.is_deepspeed_enabled or is_sharded(model))

    def _train_on(self, model: torch.nn.Module, share: Share) -> torch.Tensor:
        trainer, backward = self._trainer, self._trainer.accelerator.backward
        with (
            gradients_for(share, model),
            gathering_any_rows(trainer),
            overridden(trainer, current_gradient_accumulation_steps=1),
            overridden(trainer.args, average_tokens_across_devices=False),
            overridden(trainer.accelerator, backward=lambda loss, **options: backward(loss * share.weight, **options)),
        ):
            loss = self._stock_step(
                model, on_device(trainer, share.batch), items_argument(trainer, share.batch, share.items)
            )
        return loss * share.weight if share.weight else torch.zeros_like(loss)
