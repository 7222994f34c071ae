"""What is checked of a trainer's packs and loss on planned batches, and what the user is told of that."""

import torch
from transformers import TrainerCallback

from fastbatch.adapters.choice import KEEP_BATCHES
from fastbatch.adapters.planned.gathering import UNEQUAL_ROWS
from fastbatch.adapters.planned.loaders import TrainLoaders, fit_packing
from fastbatch.adapters.planned.losses import has_own_loss, loss_of
from fastbatch.adapters.trainer.engines import is_prepared_later
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.log import log_line, warn
from fastbatch.models.known.kinds import is_sharded, unwrapped
from fastbatch.models.packing.collator import PackingCollator, can_run_now
from fastbatch.models.packing.verify import verify_packing

_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm
_EXAMPLES = "grouping changes it: class weights can cancel in a batch of one class, and in-batch negatives are others"


class Checks(TrainerCallback):
    """Checks as `attach` is called, and again as training begins, since the trainer may have been changed."""

    def __init__(self, trainer: Trainer, loaders: TrainLoaders, is_resumed: bool) -> None:
        self._trainer, self._loaders, self._is_resumed = trainer, loaders, is_resumed
        self._has_spoken, self._verified = False, tuple[object, ...]()
        if not is_prepared_later(trainer) and can_run_now(trainer.model):
            self._check_packing(trainer.model)
        self._check_loss()

    def on_train_begin(self, *_: object, **__: object) -> None:
        trainer = self._trainer
        # ZeRO-3 gathers weights only in a pass through its engine. ZeRO 1 and 2 would take that pass for a step.
        through_engine = trainer.is_deepspeed_enabled and is_sharded(trainer.model)
        self._check_packing(trainer.model_wrapped if through_engine else trainer.model)
        self._check_loss()

    def _check_packing(self, model: torch.nn.Module) -> None:
        collator = self._trainer.data_collator
        subjects = unwrapped(self._trainer.model), collator
        if isinstance(collator, PackingCollator) and subjects != self._verified:
            fit_packing(collator, self._trainer)
            verify_packing(model, collator)
            self._verified = subjects

    def _check_loss(self) -> None:
        self.loss = loss_of(self._trainer, self._loaders.choice.loss_mean)
        if self._trainer.train_dataset is None or self._is_resumed:
            return
        batches = self._loaders.batches
        if self.loss.gathers_rows and (batches is None or not batches.ranks_have_equal_rows()):
            raise ValueError(UNEQUAL_ROWS)
        if not self._has_spoken:
            self._say_what_batches_can_do()

    def _say_what_batches_can_do(self) -> None:
        choice, args, loss = self._loaders.choice, self._trainer.args, self.loss
        rests_on_weights = choice.cuts_unevenly or (choice.deals_rows and args.world_size > 1)
        groups_rows = rests_on_weights or choice.strategy not in ("random", "unpadded")
        has_batch_norm = any(isinstance(part, _BATCH_NORMS) for part in self._trainer.model.modules())
        cause = "batch normalization" if has_batch_norm else loss.batch_dependence
        self._has_spoken = bool(cause) or loss.is_unknown
        if cause and rests_on_weights:
            warn(f"with {cause}, a row's loss may depend on its batch, and so differ on these batches. {KEEP_BATCHES}")
        elif loss.is_unknown and (groups_rows or args.world_size * args.gradient_accumulation_steps > 1):
            advice = (
                "your loss is taken to be a mean over a batch's labels. If it counts every row alike, pass attach "
                'loss_mean="rows"; loss_mean="labels" also ends this message. If it depends on the batch, '
                f"{_EXAMPLES}"
            )
            if has_own_loss(self._trainer):
                warn(f"{advice}. {KEEP_BATCHES}")
            else:  # The default leaves an unknown model as it is, and its log sends the user here.
                self._log(advice)
        elif cause and groups_rows:
            self._log(f"if {cause} depends on the batch, {_EXAMPLES}")

    def _log(self, line: str) -> None:
        if self._trainer.args.process_index == 0:
            log_line(f"fastbatch: {line}")
