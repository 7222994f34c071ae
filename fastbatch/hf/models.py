"""What a model's loss is a mean over."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

_IGNORED_LABEL = -100
_ABSENT = object()


def unwrapped(model: Any) -> Any:
    """The model inside data parallelism, torch.compile and PEFT."""
    if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return unwrapped(model._orig_mod)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_head(model: Any, *suffixes: str) -> bool:
    return any(kind.__name__.endswith(suffixes) for kind in type(model).__mro__)


def shifts_labels(model: Any) -> bool:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    return has_head(model, "ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def rows_in(batch: Any) -> int:
    values = batch.values() if isinstance(batch, Mapping) else batch
    return next((len(value) for value in values if isinstance(value, torch.Tensor) and value.ndim), 1)


class LossItems:
    """Counts the label tokens, or else the rows, that a batch's loss averages over."""

    def __init__(self, trainer: Any) -> None:
        model = unwrapped(trainer.model)
        self._trainer = trainer
        self._shifts = shifts_labels(model)
        self._by_row = has_head(model, "ForCTC")
        self.sums = self._by_row and model.config.ctc_loss_reduction == "sum"

    def count(self, batch: Any) -> int:
        labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
        if self._by_row or not isinstance(labels, torch.Tensor):
            return rows_in(batch)
        if self._shifts and labels.ndim > 1 and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int(labels.ne(_IGNORED_LABEL).sum())

    def argument(self, batch: Any, count: int) -> torch.Tensor | None:
        """`num_items_in_batch`, where Trainer would pass it.

        It is the batch's own count, so the loss is the batch's mean whether or not it divides by this.
        """
        trainer = self._trainer
        wanted = trainer.compute_loss_func is not None or (
            trainer.model_accepts_loss_kwargs and trainer.args.n_gpu <= 1
        )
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
