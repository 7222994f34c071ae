"""What a model's loss is a mean over."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.models.kinds import has_head, shifts_labels, unwrapped

_ABSENT = object()


def rows_in(batch: Any) -> int:
    values = batch.values() if isinstance(batch, Mapping) else batch
    return next((len(value) for value in values if isinstance(value, torch.Tensor) and value.ndim), 1)


class LossItems:
    """Counts the label tokens, or else the rows, that a batch's loss averages over."""

    def __init__(self, trainer: Any, by_rows: bool = False) -> None:
        model = unwrapped(trainer.model)
        model = next((part for part in model.modules() if hasattr(part, "can_generate")), model)  # Inside a wrapper.
        self._trainer = trainer
        self._shifts = shifts_labels(model)
        self._by_row = by_rows or has_head(model, "ForCTC")
        self.sums = has_head(model, "ForCTC") and model.config.ctc_loss_reduction == "sum"

    def count(self, batch: Any) -> int:
        labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
        if self._by_row or not isinstance(labels, torch.Tensor):
            return rows_in(batch)
        if self._shifts and labels.ndim > 1 and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int(labels.ne(IGNORED_LABEL).sum())

    def argument(self, batch: Any, count: int) -> torch.Tensor | None:
        """`num_items_in_batch`, for a model that takes it or a loss of the user's.

        It is the batch's own count, so the loss is the batch's mean whether or not it divides by this.
        """
        trainer = self._trainer
        own_loss = trainer.compute_loss_func is not None or not type(trainer).compute_loss.__module__.startswith(
            "transformers."
        )
        # DataParallel cannot scatter one number to a model.
        scattered = trainer.args.n_gpu > 1 and trainer.compute_loss_func is None
        wanted = not scattered if trainer.model_accepts_loss_kwargs else own_loss
        return torch.tensor(max(count, 1), device=trainer.args.device) if wanted and "labels" in batch else None


@contextmanager
def overridden(target: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes on one object for a while."""
    before = {name: vars(target).get(name, _ABSENT) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = value
