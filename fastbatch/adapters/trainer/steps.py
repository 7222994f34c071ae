"""Making a step's gradient that of the mean over all its rows or label tokens."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from fastbatch.adapters.trainer.loading import MicroBatches
from fastbatch.adapters.trainer.models import LossItems, overridden


@dataclass
class _Share:
    batch: Any
    items: int
    weight: float = 0.0


class WeightedSteps:
    """Stands in for `get_batch_samples` and `training_step`.

    Each micro-batch's loss is made its own mean, and is then weighted by its share of the step. That
    holds for any model, `compute_loss` or `compute_loss_func`, whatever it does with `num_items_in_batch`.
    """

    def __init__(self, trainer: Any, loss_items: Callable[[], LossItems]) -> None:
        self._trainer, self._loss_items = trainer, loss_items
        self._stock_step: Callable[..., torch.Tensor] = trainer.training_step
        self._waiting: deque[list[_Share]] = deque()
        self._last_batch: Any = None
        self._items = self._loss_items()

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        trainer = self._trainer
        items = self._items = self._loss_items()
        draws = [draw if isinstance(draw, MicroBatches) else [draw] for draw in islice(epoch_iterator, num_batches)]
        step = [[_Share(batch, items.count(batch)) for batch in draw] for draw in draws]
        shares = [share for draw in step for share in draw]
        self._last_batch = shares[-1].batch if shares else self._last_batch

        ranks, total, longest = trainer.args.world_size, sum(share.items for share in shares), len(step)
        if ranks > 1:
            mine = torch.tensor([[total, len(step), self._last_batch is None]], device=device)
            totals, lengths, starved = trainer.accelerator.gather(mine).T.tolist()
            total, longest = sum(totals), max(lengths)
            if longest and any(starved):
                raise ValueError(
                    f"Rank {starved.index(1)} got no rows from the stream. Use fewer ranks, or more shards."
                )
        for share in shares:
            # Ranks' gradients are averaged, which the factor `ranks` undoes.
            share.weight = 1.0 if items.sums else share.items * ranks / max(total, 1)
        # A rank whose stream has ended keeps the others company at no weight, or they would wait for ever.
        step += [[_Share(self._last_batch, 0)] for _ in range(longest - len(step))]
        self._waiting = deque(step)
        return [self._as_one(draw) for draw in step], None

    def _as_one(self, draw: list[_Share]) -> Any:
        """What Trainer counts tokens and operations on."""
        if len(draw) == 1:
            return draw[0].batch
        names = getattr(self._trainer.model, "main_input_name", "input_ids"), "attention_mask"
        first = draw[0].batch if isinstance(draw[0].batch, Mapping) else {}
        return {
            name: torch.cat([share.batch[name].flatten() for share in draw])
            for name in names
            if isinstance(first.get(name), torch.Tensor)
        }

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if not self._waiting:
            return self._stock_step(model, inputs, num_items_in_batch)
        trainer, accelerator = self._trainer, self._trainer.accelerator
        *others, last = self._waiting.popleft()
        losses = []
        if others:
            syncing = accelerator.gradient_state.sync_gradients
            accelerator.gradient_state._set_sync_gradients(False)
            for share in others:
                with nullcontext() if trainer.is_deepspeed_enabled else accelerator.no_sync(model):
                    losses.append(self._train_on(model, share))
            accelerator.gradient_state._set_sync_gradients(syncing)
        loss = sum(losses, self._train_on(model, last))
        # Trainer's closing figure is one rank's, and a rank's share of a step may always be small.
        return accelerator.reduce(loss, "mean") if trainer.args.world_size > 1 else loss

    def _train_on(self, model: Any, share: _Share) -> torch.Tensor:
        trainer, backward = self._trainer, self._trainer.accelerator.backward
        with (
            nullcontext() if share.weight else _without_gradients(model),
            overridden(trainer, current_gradient_accumulation_steps=1),
            overridden(trainer.args, average_tokens_across_devices=False),
            overridden(trainer.accelerator, backward=lambda loss, **options: backward(loss * share.weight, **options)),
        ):
            loss = self._stock_step(model, share.batch, self._items.argument(share.batch, share.items))
        return loss * share.weight if share.weight else torch.zeros_like(loss)


@contextmanager
def _without_gradients(model: Any) -> Iterator[None]:
    """The mean over no labels is NaN, and so may its gradient be. The pass must still run, for the other ranks."""
    hooks = [weight.register_hook(torch.zeros_like) for weight in model.parameters() if weight.requires_grad]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
