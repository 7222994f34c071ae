"""What must be shown before the first step: as `attach` is called, or else once the model is prepared."""

import torch
from transformers import TrainerCallback

from fastbatch._core.telling import warn
from fastbatch.adapters.trainer.habits import Habits
from fastbatch.adapters.trainer.loaders import TrainingLoader
from fastbatch.adapters.trainer.loss_trial import Findings, findings_of, is_prepared_later, own_code
from fastbatch.adapters.trainer.steps import loss_items
from fastbatch.models.kinds import has_head, is_sharded, is_stock_head, unwrapped
from fastbatch.models.packing import PackingCollator, can_run_now, fit
from fastbatch.models.verify import verify_packing
from fastbatch.table.columns import has_items
from fastbatch.table.parts import sampled_rows
from fastbatch.table.sources import source_of
from fastbatch.training.loading import is_stream
from fastbatch.training.steps import LossItems

_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm


class Checks(TrainerCallback):
    """For every strategy but "unpadded", which has its own. Each is made again if its subjects have changed."""

    rows_may_move = True

    def __init__(self, habits: Habits, training: TrainingLoader) -> None:
        self._habits, self._trainer, self._training = habits, habits.trainer, training
        self.found, self._warned = Findings(), False
        self._checked_for: tuple[object, ...] = ()
        if not is_prepared_later(self._trainer) and can_run_now(self._trainer.model):
            self._check(self._trainer.model)

    def loss_items(self) -> LossItems:
        return loss_items(self._trainer, by_rows=self.found.by_rows)

    def on_train_begin(self, *_: object, **__: object) -> None:
        trainer = self._trainer
        # ZeRO-3 gathers weights only in a pass through its engine. ZeRO 1 and 2 would take that pass for a step.
        through_engine = trainer.is_deepspeed_enabled and is_sharded(trainer.model)
        self._check(trainer.model_wrapped if through_engine else trainer.model)

    def _check(self, model: torch.nn.Module) -> None:
        trainer = self._trainer
        subjects = unwrapped(trainer.model), trainer.compute_loss, trainer.compute_loss_func, trainer.data_collator
        if subjects == self._checked_for:
            return
        if isinstance(collator := trainer.data_collator, PackingCollator) and fit(collator, trainer.model):
            verify_packing(model, collator)
        may_gather = trainer.args.world_size > 1 and not self._is_stock_loss()
        if self._training.cuts_unevenly or may_gather or self._may_count_rows():
            self.found = findings_of(self._habits, trainer.compute_loss)
            self.found.require_even_ranks(self._training.draws)
        self._checked_for = subjects
        if self._training.cuts_unevenly and not self._warned and (doubt := self._doubt()):
            self._warned = True
            warn(
                f"{doubt} a mean over rows or labels, so batches of unequal size give another gradient than "
                'random ones do. strategy="unpadded" keeps the gradient, whatever the loss.'
            )

    def keeps_gradient(self) -> bool:
        """Whether a random step that is cut unevenly has the gradient that the stock trainer would have."""
        return self._habits.own_batches() is None and self._doubt() is None

    def _is_stock_loss(self) -> bool:
        model = unwrapped(self._trainer.model)
        return is_stock_head(model) and not own_code(self._trainer, self._trainer.compute_loss)

    def _may_count_rows(self) -> bool:
        """Whether a step joins batches of equally many rows, whose labels might be the wrong weights."""
        args, dataset = self._trainer.args, self._trainer.train_dataset
        if args.gradient_accumulation_steps == 1 or self._is_stock_loss():
            return False
        if dataset is None or is_stream(dataset) or self._habits.sources():
            return False
        rows = (row for _, row in sampled_rows(source_of(dataset)))
        return any(isinstance(row, dict) and has_items(row.get("labels")) for row in rows)

    def _doubt(self) -> str | None:
        if any(isinstance(part, _BATCH_NORMS) for part in self._trainer.model.modules()):
            return "with batch normalization, the loss is not"
        if self.found.is_no_mean:
            return "the loss is not"
        is_known = self._is_stock_loss() and not has_head(unwrapped(self._trainer.model), "ForQuestionAnswering")
        return None if self.found.was_tried or is_known else "the loss could not be shown to be"
