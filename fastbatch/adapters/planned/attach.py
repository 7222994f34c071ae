"""Putting a trainer on planned batches: what is refused or said beforehand, and the stand-ins and callbacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from fastbatch.adapters.choice import KEEP_BATCHES, Choice
from fastbatch.adapters.planned.evaluate import Evaluation
from fastbatch.adapters.planned.gathering import UNEQUAL_ROWS
from fastbatch.adapters.planned.loaders import TrainLoaders, fit_packing
from fastbatch.adapters.planned.losses import has_own_loss, loss_of
from fastbatch.adapters.planned.resume import Resuming
from fastbatch.adapters.planned.steps import WeightedSteps
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.checkpoints import saved_plan
from fastbatch.adapters.trainer.engines import is_prepared_later, refuse_for_plans
from fastbatch.adapters.trainer.profiles import is_of_library, own_sampler, own_steps
from fastbatch.adapters.trainer.stand_ins import put_on, set_by_user, take_off
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.log import log_line, warn
from fastbatch.models.known.kinds import is_sharded, is_stock_head, unwrapped
from fastbatch.models.packing.collator import PackingCollator, can_run_now
from fastbatch.models.packing.verify import verify_packing
from fastbatch.planning.cursor import State
from fastbatch.training.collation import is_stream

_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm
_EXAMPLES = "grouping changes it: class weights can cancel in a batch of one class, and in-batch negatives are others"


class PlannedTraining:
    """Making it refuses what would go wrong, and changes nothing of the trainer."""

    def __init__(self, trainer: Trainer, choice: Choice, is_resumed: bool = False) -> None:
        self._trainer, self._is_resumed, dataset = trainer, is_resumed, trainer.train_dataset
        refuse_for_plans(trainer, splits=choice.strategy == "split")
        folder = Path(trainer.args.output_dir or "")
        if not is_resumed and own_sampler(trainer):
            self._refuse_to_discard_sampler(get_last_checkpoint(folder) if folder.is_dir() else None)
        # A rank whose stream has ended goes on at no weight.
        ends_apart = dataset is not None and is_stream(dataset) and trainer.args.world_size > 1
        if (name := own_steps(trainer)) and (choice.cuts_unevenly or choice.balance_ranks or ends_apart):
            raise ValueError(
                f"{type(trainer).__name__} has its own {name}, so batches of unequal size cannot be given their "
                f'weights. Use strategy="uniform" without max_tokens. {KEEP_BATCHES}'
            )
        self._loaders = TrainLoaders(trainer, choice)
        if dataset is not None:
            self._loaders.prepare()

    def _refuse_to_discard_sampler(self, checkpoint: str | None) -> None:
        """Unless a run that is already on a plan is to be finished."""
        if (sampler := own_sampler(self._trainer)) is not None and saved_plan(checkpoint) is None:
            raise ValueError(f"These batches would discard {sampler}, on which training may rely. {KEEP_BATCHES}")

    def start(self) -> dict[str, object]:
        """Adds the callbacks, and returns the stand-ins."""
        trainer, loaders = self._trainer, self._loaders
        self._checks = Checks(trainer, loaders, self._is_resumed)
        steps = WeightedSteps(trainer, lambda: self._checks.loss)
        evaluation = Evaluation(trainer, loaders.choice)
        self._resuming = Resuming(trainer, loaders, steps.weights)
        stand_ins = [
            loaders.get_train_dataloader,
            steps.training_step,
            *([] if own_steps(trainer) else [steps.get_batch_samples]),
            evaluation.get_eval_dataloader,
            evaluation.get_test_dataloader,
            evaluation.evaluation_loop,
        ]
        methods: dict[str, object] = {method.__name__: method for method in stand_ins}
        methods[upstream.SAVES_CHECKPOINT] = partial(self._resuming.save, getattr(trainer, upstream.SAVES_CHECKPOINT))
        if (count := getattr(trainer, "num_tokens", None)) is not None:  # transformers 4 reads a whole pass for this.
            methods["num_tokens"] = lambda _, *more: count(loaders.get_train_dataloader(), *more)
        trainer.callback_handler.callbacks.insert(0, self._resuming)
        trainer.callback_handler.callbacks.append(self._checks)
        return methods

    def run(self, run: Callable[..., object], *arguments: object, **options: Any) -> object:
        """Stands in for Trainer's loop, which counts an epoch's steps before any callback sees the checkpoint."""
        checkpoint = options.get("resume_from_checkpoint")
        if self._trainer.get_train_dataloader == self._loaders.get_train_dataloader:
            self._refuse_to_discard_sampler(checkpoint)
        with self._resuming.from_checkpoint(checkpoint):
            return run(*arguments, **options)

    def stop(self) -> None:
        self._trainer.remove_callback(self._resuming)
        self._trainer.remove_callback(self._checks)


@contextmanager
def plan_resumed(trainer: Trainer, saved: State) -> Iterator[PlannedTraining]:
    """Puts a trainer that has its own batches on a checkpoint's plan, for one run."""
    chosen = saved.get("options", {})
    options = {name: chosen[name] for name in ("strategy", "max_tokens") if chosen.get(name) is not None}
    # Either way a step has the same rows. A checkpoint that does not say dealt them if its loss was a mean.
    code = trainer.compute_loss_func, type(trainer).compute_loss, set_by_user(trainer, "compute_loss")
    is_stock = is_stock_head(unwrapped(trainer.model)) and all(map(is_of_library, filter(None, code)))
    deals_rows = options.get("strategy") == "unpadded" and saved.get("deals_rows", is_stock)
    choice = Choice(options, balance_ranks=deals_rows, loss_mean=saved.get("loss_mean"))
    planned = PlannedTraining(trainer, choice, is_resumed=True)
    put_on(trainer, methods := planned.start())
    try:
        yield planned
    finally:
        take_off(trainer, len(methods))
        planned.stop()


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
