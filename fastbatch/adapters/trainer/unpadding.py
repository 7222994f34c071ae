"""strategy="unpadded": an unpadded model, and whatever else the trainer's loss is shown to allow."""

from collections.abc import Mapping
from dataclasses import replace
from functools import wraps

import numpy as np
import torch
from transformers import Trainer as StockTrainer
from transformers import TrainerCallback

from fastbatch._core.telling import tell
from fastbatch.adapters.trainer.habits import Habits
from fastbatch.adapters.trainer.loaders import TrainingLoader
from fastbatch.adapters.trainer.loss_trial import Findings, Loss, findings_of, is_prepared_later
from fastbatch.adapters.trainer.steps import loss_items
from fastbatch.collators.kinds import parts_of
from fastbatch.models.backbone import UnpaddedBackbone
from fastbatch.models.head import StockHead
from fastbatch.models.kinds import unwrapped
from fastbatch.models.patch import patch_of
from fastbatch.models.reading import LOSS_ONLY
from fastbatch.models.unpad import language_heads, method_of, unpad, unpadded_backbones
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import padding_of
from fastbatch.training.describing import counted
from fastbatch.training.loading import TrainingDraws
from fastbatch.training.steps import LossItems

_COUNTED_BATCHES = 1000


class Unpadding(TrainerCallback):
    def __init__(self, habits: Habits, training: TrainingLoader) -> None:
        self._habits, trainer = habits, habits.trainer
        if parts_of(trainer.data_collator).packer:
            raise ValueError('Packed batches have no padding to take out. Leave out strategy="unpadded", or packing.')
        self._trainer, self._training, self.found, self._line = trainer, training, Findings(), ""
        self._undo_for: list[torch.nn.Module] = []
        self._settled_for: tuple[object, ...] = ()

    @property
    def rows_may_move(self) -> bool:
        """Whether evaluation may sort rows: the loss does not care, or there is no training to try it on."""
        return self.found.is_mean or self._trainer.train_dataset is None

    def loss_items(self) -> LossItems:
        return loss_items(self._trainer, by_rows=self.found.by_rows)

    def start(self) -> Loss:
        """Unpads the model, and returns what stands in for `compute_loss`."""
        trainer = self._trainer
        self._stock_loss: Loss = trainer.compute_loss
        self._compute_loss = self._telling_the_head(self._stock_loss)
        self._unpad()
        if not is_prepared_later(trainer):
            self._settle()
        return self._compute_loss

    def stop(self) -> None:
        for model in self._undo_for:
            unpad(model, method="off")

    def on_train_begin(self, *_: object, **__: object) -> None:
        """The model and the loss may have changed since `attach`. Several ranks always try the loss again."""
        self._unpad()
        if self._trainer.args.world_size > 1 or self._settled_for != self._subjects():
            self._settle()

    def on_evaluate(self, *_: object, **__: object) -> None:
        for backbone in unpadded_backbones(self._trainer.model):
            backbone.forget_evaluations()

    on_predict = on_evaluate

    def _subjects(self) -> tuple[object, ...]:
        trainer = self._trainer
        backbones = unpadded_backbones(trainer.model)
        return self._loss(), trainer.compute_loss_func, trainer.data_collator, backbones, self._training.draws

    def _loss(self) -> Loss:
        """Ours is not yet on the trainer during `attach`."""
        loss: Loss = self._trainer.compute_loss
        return self._compute_loss if loss == self._stock_loss else loss

    def _unpad(self) -> None:
        for model in (self._trainer.model, *self._habits.companions()):
            method = method_of(model)
            if method == "off":
                self._undo_for.append(model)
            keep_logits = all(head.keep_logits for head in language_heads(model))
            unpad(model, method="auto" if method == "off" else method, keep_logits=keep_logits)

    def _settle(self) -> None:
        trainer, backbones = self._trainer, unpadded_backbones(self._trainer.model)
        heads = language_heads(trainer.model)
        for backbone in backbones:
            backbone.declined_calls = 0
        for head in heads:
            head.passes_without_logits = 0
        found = findings_of(self._habits, self._loss()) if backbones else Findings()
        if self._settled_for == self._subjects():  # The first trial was before mixed precision, and so the sharper.
            found &= self.found
        self.found, self._settled_for = found, self._subjects()
        if (draws := self._training.draws) is not None and isinstance(spec := draws.planner.spec, BatchSpec):
            draws.plan_by(replace(spec, balanced=found.is_mean).planner(draws.planner.sizes, trainer.args.world_size))
        found.require_even_ranks(draws)
        if trainer.args.process_index == 0 and (line := self._described(backbones)) != self._line:
            tell(line)
            self._line = line

    def _telling_the_head(self, compute_loss: Loss) -> Loss:
        """Trainer's own `compute_loss` takes nothing but the loss from a stock head, which then needs no logits."""
        trainer, is_stock = self._trainer, getattr(compute_loss, "__func__", None) is StockTrainer.compute_loss

        @wraps(compute_loss)
        def telling(model: torch.nn.Module, inputs: object, *args: object, **kwargs: object) -> object:
            wants_outputs = args[0] if args else kwargs.get("return_outputs")
            reads_logits = trainer.compute_loss_func is not None or trainer.label_smoother is not None
            head = patch_of(unwrapped(trainer.model), StockHead)
            if (
                is_stock
                and head
                and not (wants_outputs or reads_logits or head.is_bypassed())
                and isinstance(inputs, Mapping)
            ):
                inputs = {**inputs, LOSS_ONLY: True}
            return compute_loss(model, inputs, *args, **kwargs)

        return telling

    def _described(self, backbones: list[UnpaddedBackbone]) -> str:
        draws = self._training.draws
        parts = ["fastbatch: the trainer's own batches" if draws is None else counted(draws.sampler.plan(0))]
        backbones = [patch for patch in backbones if not patch.declined_calls]
        served = [(patch, method) for patch in backbones if (method := patch.method) is not None]
        if not served:
            unchecked = any(patch.support is None for patch in backbones)
            parts.append("the model is checked at its first step" if unchecked else "the model keeps its padding")
        else:
            names = " and ".join(dict.fromkeys(f'"{method.name}"' for _, method in served))
            parts.append(f"unpadded by {names}{'' if draws is None else self._saving(served[0][0], draws)}")
        if any(unpadded_backbones(model) for model in self._habits.companions()):
            parts.append("the models beside it are unpadded too")
        if any(head.passes_without_logits for head in language_heads(self._trainer.model)):
            parts.append("logits only where there is a label")
        if draws is not None and draws.planner.world_size > 1:
            otherwise = "ranks keep their random batches, as the loss was not shown to be a mean over rows or labels"
            parts.append("ranks get like numbers of tokens" if self.found.is_mean else otherwise)
        return "; ".join(parts)

    def _saving(self, backbone: UnpaddedBackbone, draws: TrainingDraws) -> str:
        if self._training.parts is None:
            return ""
        plan, cost, inputs = draws.sampler.plan(0), padding_of(self._trainer.data_collator), self._training.parts[0]
        padded = computed = 0
        for rows in plan[:_COUNTED_BATCHES]:
            mask = np.arange(cost.width(int(inputs.lengths[rows].max()))) < inputs.of_lines(rows)[:, None]
            padded, computed = padded + mask.size, computed + backbone.tokens_computed(mask, self._trainer.args.device)
        scope = f" in the first {_COUNTED_BATCHES:,} batches" if len(plan) > _COUNTED_BATCHES else ""
        stored = ", with the padding that rows are stored with" if inputs.has_padding else ""
        return f", which saves {1 - computed / padded if padded else 0:.1%} of the input tokens{scope}{stored}"
