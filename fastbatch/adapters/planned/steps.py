"""Running Trainer's steps with each batch's weight."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch

from fastbatch.adapters.planned.gathering import gathering_any_rows
from fastbatch.adapters.planned.losses import Loss
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.unpad import unpadding_of
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.nested import Nested, mapped
from fastbatch.common.overriding import overridden
from fastbatch.models.known.kinds import is_sharded
from fastbatch.training.tokens import rows_in
from fastbatch.training.weights import StepWeights, WeightedBatch, micro_batches_of, zero_gradients_if_unweighted


def to_trainers_device(trainer: Trainer, batch: Nested) -> Nested:
    """As accelerate's loaders move it."""
    device, waits = trainer.args.device, not trainer.accelerator.non_blocking
    if device.type == "cpu":
        return batch
    return mapped(batch, lambda tensor: tensor.to(device, non_blocking=not waits))


def items_argument(trainer: Trainer, batch: Mapping[str, object], count: int) -> torch.Tensor | None:
    """Makes `num_items_in_batch`, for a model that takes it or a loss of the user's.

    It is the batch's own count of labels, so the loss is the batch's mean whether or not it divides by this.
    """
    has_function, device = trainer.compute_loss_func is not None, trainer.args.device
    takes_it = has_function or not type(trainer).compute_loss.__module__.startswith("transformers.")
    if "labels" not in batch or not (trainer.model_accepts_loss_kwargs or takes_it):
        return None
    if trainer.args.n_gpu <= 1 or not trainer.model_accepts_loss_kwargs:
        return torch.full((), max(count, 1), device=device)
    # nn.DataParallel scatters an entry to each replica that gets rows. Trainer then takes the mean of their losses.
    replicas = len(torch.empty(rows_in(batch)).chunk(trainer.args.n_gpu))
    return torch.full((replicas, 1), max(count, 1) / (1 if has_function else replicas), device=device)


class _Summary(dict[str, torch.Tensor]):
    """What Trainer's loop counts tokens on, where that cannot be the batch: it is in pieces, or its mask is 4D."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__(tensors)
        self._as_made = [*map(id, self.values())]

    def is_unchanged(self) -> bool:
        return [*map(id, self.values())] == self._as_made


class WeightedSteps:
    """Stands in for `get_batch_samples` and `training_step`.

    Each micro-batch's loss is made its own mean, and is then weighted by its share of the step. That
    holds for any model, `compute_loss` or `compute_loss_func`, whatever it does with `num_items_in_batch`.
    """

    def __init__(self, trainer: Trainer, loss: Callable[[], Loss]) -> None:
        self._trainer, self._loss, self._stock_step = trainer, loss, trainer.training_step
        self.weights = StepWeights(trainer.accelerator.gather if trainer.args.world_size > 1 else None)
        # The micro-batches of each batch of this step that is still to come, and how many batches the step has.
        self._waiting: deque[list[WeightedBatch]] = deque()
        self._accumulated = 1
        # The losses of this step's earlier batches.
        self._reported: list[torch.Tensor] = []

    def get_batch_samples(
        self, epoch_iterator: Iterator[object], num_batches: int, device: torch.device
    ) -> tuple[list[object], None]:
        items, batches = self._loss().items, map(micro_batches_of, islice(epoch_iterator, num_batches))
        step = [[WeightedBatch(piece, items.count(piece)) for piece in pieces] for pieces in batches]
        self._waiting = deque(self.weights.weigh(step, device, items.sums))
        self._accumulated = len(self._waiting)
        self._reported.clear()
        pieces = [piece for pieces in self._waiting for piece in pieces]
        if (unpadding := unpadding_of(self._trainer)) is not None:
            # A piece without weight has its gradients set to zero, which must not reach the others'.
            unpadding.merging.expect([piece.batch if all(x.weight for x in pieces) else None for piece in pieces])
        return [*map(self._for_loop, self._waiting)], None

    def _needs_summary(self, pieces: list[WeightedBatch]) -> bool:
        counts_real_tokens = self._trainer.args.include_num_input_tokens_seen == "non_padding"
        return len(pieces) > 1 or (counts_real_tokens and getattr(pieces[0].batch, "row_lengths", None) is not None)

    def _for_loop(self, pieces: list[WeightedBatch]) -> object:
        batches = [piece.batch for piece in pieces]
        if not self._needs_summary(pieces):
            return batches[0]
        if not isinstance(first := batches[0], Mapping):
            return _Summary({})
        if getattr(first, "row_lengths", None) is None:
            names = getattr(self._trainer.model, "main_input_name", "input_ids"), "attention_mask"
            present = [name for name in names if isinstance(first.get(name), torch.Tensor)]
            return _Summary({name: torch.cat([batch[name].flatten() for batch in batches]) for name in present})
        real = sum(int(batch.row_lengths.sum()) for batch in batches)
        ids = torch.cat([batch["input_ids"].flatten() for batch in batches])
        return _Summary({"input_ids": ids, "attention_mask": torch.arange(len(ids)) < real})

    def _pieces_of(self, inputs: Any) -> list[WeightedBatch]:
        """The batch that `training_step` was given, which a wrapper may have changed, with the weight that is due."""
        pieces = self._waiting.popleft()
        if not self._needs_summary(pieces):
            return [WeightedBatch(inputs, self._loss().items.count(inputs), pieces[0].weight)]
        if not (isinstance(inputs, _Summary) and inputs.is_unchanged()):
            raise ValueError(
                "Code around training_step has changed a batch that stands for several micro-batches, or for packs. "
                "Change it in a subclass's training_step instead, which is given each of them."
            )
        return pieces

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: int | None = None) -> torch.Tensor:
        if not self._waiting:  # The trainer makes its own steps.
            with gathering_any_rows(self._trainer, self._loss()):
                return self._stock_step(model, inputs, num_items_in_batch)
        trainer, accelerator = self._trainer, self._trainer.accelerator
        *others, last = self._pieces_of(inputs)
        losses, syncing = [], accelerator.gradient_state.sync_gradients
        for piece in others:
            upstream.set_syncing(trainer, False)
            with accelerator.no_sync(model) if self._may_put_off_sync(model) else nullcontext():
                losses.append(self._train_on(model, piece))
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

    def _train_on(self, model: torch.nn.Module, piece: WeightedBatch) -> torch.Tensor:
        trainer, backward = self._trainer, self._trainer.accelerator.backward
        # Such a loss divides by the step's batches or by its items. It is shown a step of batches like this one.
        batches = self._accumulated if getattr(trainer, "loss_is_scaled_for_ga", None) else 1
        counted = self._loss().items
        labels = counted.count_labels(piece.batch) if counted.by_row else piece.items
        weight, items = piece.weight * batches, items_argument(trainer, piece.batch, labels * batches)
        with (
            zero_gradients_if_unweighted(piece, model),
            gathering_any_rows(trainer, self._loss()),
            overridden(trainer, current_gradient_accumulation_steps=batches),
            overridden(trainer.args, average_tokens_across_devices=False),
            overridden(trainer.accelerator, backward=lambda loss, **options: backward(loss * weight, **options)),
        ):
            loss = self._stock_step(model, to_trainers_device(trainer, piece.batch), items)
        return loss * weight if weight else torch.zeros_like(loss)
