"""Keeping a trainer's models unpadded."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from transformers import Trainer as StockTrainer
from transformers import TrainerCallback

from fastbatch.adapters.trainer.profiles import other_models
from fastbatch.adapters.trainer.savings_log import SavingsLog
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.models.head import StockHead
from fastbatch.models.head_rules import is_called_unseen
from fastbatch.models.kinds import unwrapped
from fastbatch.models.patch import patch_of
from fastbatch.models.reading import LOSS_ONLY
from fastbatch.models.unpad import can_unpad, language_heads, method_of, unpad, unpadded_backbones


class Unpadding(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._log = trainer, SavingsLog(trainer)
        # For each model, whether it was unpadded here. `model_init` makes one for each run, which must not stay alive.
        self._models: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()

    def start(self) -> Callable[..., Any]:
        """Unpads the models, and returns what stands in for `compute_loss`."""
        trainer, compute_loss = self._trainer, self._trainer.compute_loss
        is_stock = getattr(compute_loss, "__func__", None) is StockTrainer.compute_loss

        @wraps(compute_loss)
        def stand_in(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> object:
            self._log.note_lengths(inputs)
            wants_outputs = args[0] if args else kwargs.get("return_outputs")
            if is_stock and not wants_outputs and isinstance(inputs, Mapping) and self._takes_only_the_loss(model):
                inputs = {**inputs, LOSS_ONLY: True}
            return compute_loss(model, inputs, *args, **kwargs)

        self.unpad_models()
        trainer.callback_handler.callbacks += [self, self._log]
        return stand_in

    def stop(self) -> None:
        for model, was_unpadded_here in self._models.items():
            if was_unpadded_here:
                unpad(model, method="off")

    def unpad_models(self) -> None:
        for model in (self._trainer.model, *filter(can_unpad, other_models(self._trainer))):
            if (method := method_of(model)) != "off":
                keeps = all(head.keep_logits for head in language_heads(model))
                shares = all(backbone.share_prefixes for backbone in unpadded_backbones(model))
                unpad(model, method=method, keep_logits=keeps, share_prefixes=shares)
            elif model not in self._models:  # Otherwise the user has turned it off since.
                unpad(model)
            self._models.setdefault(model, method == "off")

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Since `attach`, a model may have been made anew, sharded, or given Liger's `forward`."""
        self.unpad_models()

    def on_evaluate(self, *_: object, **__: object) -> None:
        for model in (self._trainer.model, *other_models(self._trainer)):
            for backbone in unpadded_backbones(model):
                backbone.forget_evaluations()

    on_predict = on_evaluate

    def _takes_only_the_loss(self, model: nn.Module) -> bool:
        """Trainer's own `compute_loss` takes nothing else from a stock head, which then needs no logits."""
        trainer = self._trainer
        head = patch_of(unwrapped(trainer.model), StockHead)
        reads_logits = trainer.compute_loss_func is not None or trainer.label_smoother is not None
        if head is None or reads_logits or head.is_bypassed():
            return False
        return is_called_unseen(head.module, model)
