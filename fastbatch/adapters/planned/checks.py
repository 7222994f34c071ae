"""What must be shown before the first step: as `attach` is called, or else once the model is prepared."""

import torch
from transformers import TrainerCallback

from fastbatch.adapters.choice import KEEP_BATCHES, Choice
from fastbatch.adapters.planned.loaders import TrainLoaders, fit_packing
from fastbatch.adapters.planned.loss_trial import LossKind, try_loss
from fastbatch.adapters.planned.steps import loss_items
from fastbatch.adapters.trainer.engines import is_prepared_later
from fastbatch.adapters.trainer.profiles import (
    datasets_of,
    has_stock_loss,
    has_users_loss,
    has_users_loss_code,
    overridden_method,
)
from fastbatch.adapters.trainer.stand_ins import set_by_user
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.log import log_line, warn
from fastbatch.models.known.head_rules import is_changed_head, rule_of
from fastbatch.models.known.kinds import has_head, is_sharded, unwrapped
from fastbatch.models.packing.collator import PackingCollator, can_run_now
from fastbatch.models.packing.verify import verify_packing
from fastbatch.table.columns import has_items
from fastbatch.table.parts import sampled_rows
from fastbatch.table.sources import source_of
from fastbatch.training.collation import is_stream
from fastbatch.training.weights import LossItems

_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm
_EXAMPLES = "class weights can cancel in a batch of one class, and a row's in-batch negatives become others"


class Checks(TrainerCallback):
    """Each is made again if its subjects have changed. None changes the batches that the user chose."""

    def __init__(self, trainer: Trainer, choice: Choice, loaders: TrainLoaders) -> None:
        self._trainer, self._choice, self._loaders = trainer, choice, loaders
        self.loss, self._has_spoken = LossKind(), False
        self._checked_for: tuple[object, ...] = ()
        if not is_prepared_later(trainer) and can_run_now(trainer.model):
            self._check(trainer.model)

    def loss_items(self) -> LossItems:
        return loss_items(self._trainer, by_rows=self.loss.by_rows)

    def loss_depends_on_batch(self) -> bool:
        """Whether it is known to, or is the user's and was not shown to be a mean. Evaluation then keeps its order."""
        is_unknown = has_users_loss_code(self._trainer) and not self.loss.is_mean
        return self.loss.is_no_mean or self._reads_padding() or is_unknown

    def on_train_begin(self, *_: object, **__: object) -> None:
        trainer = self._trainer
        # ZeRO-3 gathers weights only in a pass through its engine. ZeRO 1 and 2 would take that pass for a step.
        through_engine = trainer.is_deepspeed_enabled and is_sharded(trainer.model)
        self._check(trainer.model_wrapped if through_engine else trainer.model)

    def _check(self, model: torch.nn.Module) -> None:
        trainer, choice, batches = self._trainer, self._choice, self._loaders.batches
        losses = set_by_user(trainer, "compute_loss"), trainer.compute_loss_func
        subjects = unwrapped(trainer.model), *losses, trainer.data_collator
        if subjects == self._checked_for:
            return
        if isinstance(collator := trainer.data_collator, PackingCollator):
            fit_packing(collator, trainer)
            verify_packing(model, collator)
        has_ranks = trainer.args.world_size > 1
        rests_on_weights = choice.cuts_unevenly or (choice.deals_rows and has_ranks)
        groups_rows = choice.strategy not in ("random", "unpadded") and trainer.train_dataset is not None
        is_users = has_users_loss(trainer) or is_changed_head(unwrapped(trainer.model))
        may_change_loss = (rests_on_weights and not self._is_plain_mean()) or (groups_rows and is_users)
        self.loss = LossKind()
        if may_change_loss or (not has_stock_loss(trainer) and (has_ranks or self._may_count_rows())):
            self.loss = try_loss(trainer, batches)
            if self.loss.gathers_rows and batches is not None and not batches.ranks_have_equal_rows():
                raise ValueError(
                    "The loss gathers its rows from all ranks, which fails where they have unequally many. Use "
                    f'strategy="uniform" without max_tokens, and set dataloader_drop_last=True. {KEEP_BATCHES}'
                )
        self._checked_for = subjects
        if may_change_loss and not self._has_spoken:
            self._say_what_grouping_can_do(rests_on_weights)

    def _is_plain_mean(self) -> bool:
        """The rule, which spares the trial: Trainer's own loss over one of the usual heads, as it was written."""
        trainer, head = self._trainer, unwrapped(self._trainer.model)
        if not has_stock_loss(trainer) or overridden_method(trainer, "compute_loss") or rule_of(head) is None:
            return False
        is_more = getattr(head.config, "output_router_logits", False) or self._reads_padding()
        return not is_more and not is_changed_head(head) and not self._has_batch_norm()

    def _say_what_grouping_can_do(self, rests_on_weights: bool) -> None:
        doubt, has_code = self._doubt(), has_users_loss_code(self._trainer)
        self._has_spoken = has_code or doubt is not None
        if doubt is not None and (rests_on_weights or has_code or self.loss.is_no_mean or self._has_batch_norm()):
            warn(
                f"{doubt} a mean over rows or labels, so these batches can give it another gradient than random "
                f"ones do: {_EXAMPLES}. {KEEP_BATCHES}"
            )
        elif self._has_spoken and self._trainer.args.process_index == 0:
            log_line(
                f"fastbatch: unless your loss is always a mean over rows or labels, grouping changes it: {_EXAMPLES}"
            )

    def _has_batch_norm(self) -> bool:
        return any(isinstance(part, _BATCH_NORMS) for part in self._trainer.model.modules())

    def _may_count_rows(self) -> bool:
        """Whether a step joins batches of equally many rows, whose labels might be the wrong weights."""
        trainer, dataset = self._trainer, self._trainer.train_dataset
        if trainer.args.gradient_accumulation_steps == 1:
            return False
        if dataset is None or is_stream(dataset) or datasets_of(trainer):
            return False
        rows = (row for _, row in sampled_rows(source_of(dataset)))
        return any(isinstance(row, dict) and has_items(row.get("labels")) for row in rows)

    def _reads_padding(self) -> bool:
        return has_head(unwrapped(self._trainer.model), "ForQuestionAnswering")

    def _doubt(self) -> str | None:
        if self._has_batch_norm():
            return "with batch normalization, the loss is not"
        if self.loss.is_no_mean:
            return "the loss is not"
        is_known = has_stock_loss(self._trainer) and not self._reads_padding()
        return None if self.loss.was_tried or is_known else "the loss could not be shown to be"
