"""Putting a trainer on planned batches: what is refused beforehand, and the stand-ins and callbacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from fastbatch.adapters.choice import KEEP_BATCHES, Choice
from fastbatch.adapters.planned.checks import Checks
from fastbatch.adapters.planned.evaluate import Evaluation
from fastbatch.adapters.planned.loaders import TrainLoaders
from fastbatch.adapters.planned.resume import Resuming
from fastbatch.adapters.planned.steps import WeightedSteps
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.checkpoints import saved_plan
from fastbatch.adapters.trainer.engines import refuse_for_plans
from fastbatch.adapters.trainer.profiles import is_of_library, own_sampler, own_steps
from fastbatch.adapters.trainer.stand_ins import put_on, set_by_user, take_off
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.models.known.kinds import is_stock_head, unwrapped
from fastbatch.planning.cursor import State
from fastbatch.training.collation import is_stream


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
