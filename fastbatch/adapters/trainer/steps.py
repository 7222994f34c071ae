"""Running Trainer's steps with each batch's weight."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch

from fastbatch._core.overriding import overridden
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.models.kinds import has_head, shifts_labels, unwrapped
from fastbatch.training.steps import LossItems, Share, StepWeights, gradients_for


def loss_items(trainer: Trainer, by_rows: bool = False) -> LossItems:
    model = unwrapped(trainer.model)
    model = next((part for part in model.modules() if hasattr(part, "can_generate")), model)  # Inside a wrapper.
    is_ctc = has_head(model, "ForCTC")
    return LossItems(shifts_labels(model), by_rows or is_ctc, is_ctc and model.config.ctc_loss_reduction == "sum")


def items_argument(trainer: Trainer, batch: Mapping[str, object], count: int) -> torch.Tensor | None:
    """`num_items_in_batch`, for a model that takes it or a loss of the user's.

    It is the batch's own count, so the loss is the batch's mean whether or not it divides by this.
    """
    has_function = trainer.compute_loss_func is not None
    own_loss = has_function or not type(trainer).compute_loss.__module__.startswith("transformers.")
    # DataParallel cannot scatter one number to a model.
    wanted = (trainer.args.n_gpu <= 1 or has_function) if trainer.model_accepts_loss_kwargs else own_loss
    return torch.tensor(max(count, 1), device=trainer.args.device) if wanted and "labels" in batch else None


class WeightedSteps:
    """Stands in for `get_batch_samples` and `training_step`.

    Each micro-batch's loss is made its own mean, and is then weighted by its share of the step. That
    holds for any model, `compute_loss` or `compute_loss_func`, whatever it does with `num_items_in_batch`.
    """

    def __init__(self, trainer: Trainer, items: Callable[[], LossItems]) -> None:
        self._trainer, self._items, self._stock_step = trainer, items, trainer.training_step
        self._weights = StepWeights(trainer.accelerator.gather if trainer.args.world_size > 1 else None)
        self._waiting: deque[list[Share]] = deque()

    def get_batch_samples(
        self, epoch_iterator: Iterator[object], num_batches: int, device: torch.device
    ) -> tuple[list[object], None]:
        self._waiting = deque(self._weights.weigh(islice(epoch_iterator, num_batches), self._items(), device))
        return [draw[0].batch if len(draw) == 1 else self._as_one(draw) for draw in self._waiting], None

    def _as_one(self, draw: list[Share]) -> object:
        """What Trainer counts tokens and operations on."""
        first = draw[0].batch if isinstance(draw[0].batch, Mapping) else {}
        names = getattr(self._trainer.model, "main_input_name", "input_ids"), "attention_mask"
        tensors = [name for name in names if isinstance(first.get(name), torch.Tensor)]
        return {name: torch.cat([share.batch[name].flatten() for share in draw]) for name in tensors}

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: int | None = None) -> torch.Tensor:
        if not self._waiting:
            return self._stock_step(model, inputs, num_items_in_batch)
        trainer, accelerator = self._trainer, self._trainer.accelerator
        *others, last = self._waiting.popleft()
        losses, syncing = [], accelerator.gradient_state.sync_gradients
        for share in others:
            upstream.set_syncing(trainer, False)
            with nullcontext() if trainer.is_deepspeed_enabled else accelerator.no_sync(model):
                losses.append(self._train_on(model, share))
            upstream.set_syncing(trainer, syncing)
        loss = sum(losses, self._train_on(model, last))
        # Trainer's closing figure is one rank's, and a rank's share of a step may always be small.
        return accelerator.reduce(loss, "mean") if trainer.args.world_size > 1 else loss

    def _train_on(self, model: torch.nn.Module, share: Share) -> torch.Tensor:
        trainer, backward = self._trainer, self._trainer.accelerator.backward
        with (
            gradients_for(share, model),
            overridden(trainer, current_gradient_accumulation_steps=1),
            overridden(trainer.args, average_tokens_across_devices=False),
            overridden(trainer.accelerator, backward=lambda loss, **options: backward(loss * share.weight, **options)),
        ):
            loss = self._stock_step(model, share.batch, items_argument(trainer, share.batch, share.items))
        return loss * share.weight if share.weight else torch.zeros_like(loss)
