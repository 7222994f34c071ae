"""Putting stand-ins for some of its methods on a trainer, and taking them off again."""

from functools import partial
from typing import NamedTuple

from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.checks import Checks
from fastbatch.adapters.trainer.columns import for_stock_loaders
from fastbatch.adapters.trainer.engines import refuse_wrong_set_ups
from fastbatch.adapters.trainer.epochs import EpochKeeper, run_at_saved_version
from fastbatch.adapters.trainer.evaluation import Evaluation
from fastbatch.adapters.trainer.habits import REPLACED, Habits
from fastbatch.adapters.trainer.loaders import TrainingLoader, measurer
from fastbatch.adapters.trainer.steps import WeightedSteps
from fastbatch.adapters.trainer.unpadding import Unpadding
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.samplers.base import PlannedSampler, planner_of
from fastbatch.streams.batch_stream import BatchStream
from fastbatch.table.lengths import Measure
from fastbatch.table.row_source import NoLengths
from fastbatch.training.loading import is_stream
from fastbatch.training.measuring import USUAL_COLUMN


def attach(
    trainer: Trainer,
    sampler: PlannedSampler | None,
    column: Measure,
    options: dict[str, object],
    habits: Habits | None = None,
) -> None:
    habits, dataset = habits or Habits(trainer), trainer.train_dataset
    only_unpads = options == {"strategy": "unpadded"} and column == USUAL_COLUMN
    measuring = partial(measurer, habits, habits.measure(column), not only_unpads)
    training = TrainingLoader(habits, None if sampler is None else planner_of(sampler), measuring, options)
    refuse_wrong_set_ups(trainer, splits=training.strategy == "split")
    if not only_unpads and (own := habits.own_batches()) is not None:
        own.object_to_others()
    if not only_unpads and (name := habits.own_steps()) and _needs_weights(trainer, training):
        raise ValueError(
            f"{type(trainer).__name__} has its own {name}, so batches of unequal size cannot be given their weights. "
            'Use strategy="unpadded" with no other option, or "uniform" without max_tokens.'
        )
    unpadding = Unpadding(habits, training) if training.strategy == "unpadded" else None
    keeps_its_stream = dataset is not None and is_stream(dataset) and not isinstance(dataset, BatchStream)
    plans = not only_unpads or (habits.may_plan_unpadded() and not keeps_its_stream)
    if plans and dataset is not None:
        try:
            training.prepare()  # Bad options fail here, before the trainer has been changed.
        except NoLengths:
            if not only_unpads:
                raise
            plans = False

    detach(trainer)
    checks = unpadding or Checks(habits, training)
    methods = for_stock_loaders(habits)
    if plans:
        steps = WeightedSteps(trainer, checks.loss_items)
        keeper = EpochKeeper(trainer, training, steps.weights)
        methods |= _stand_ins(habits, keeper, steps)
        evaluation = Evaluation(habits, partial(measurer, habits, column, False), checks)
        evaluating = evaluation.get_eval_dataloader, evaluation.get_test_dataloader, evaluation.evaluation_loop
        methods |= {method.__name__: method for method in evaluating}
        trainer.callback_handler.callbacks.insert(0, keeper)
    if unpadding is not None:
        methods["compute_loss"] = unpadding.start()
    trainer.add_callback(checks)
    vars(trainer).update(methods, **{REPLACED: {name: vars(trainer).get(name) for name in methods}})


def _needs_weights(trainer: Trainer, training: TrainingLoader) -> bool:
    """A rank whose stream has ended goes on at no weight."""
    streams = trainer.train_dataset is not None and is_stream(trainer.train_dataset)
    return training.cuts_unevenly or (streams and trainer.args.world_size > 1)


def _stand_ins(habits: Habits, keeper: EpochKeeper, steps: WeightedSteps) -> dict[str, object]:
    trainer, training = habits.trainer, keeper.training
    weighing = () if habits.own_steps() else (steps.get_batch_samples, steps.training_step)
    stand_ins = training.get_train_dataloader, *weighing
    methods: dict[str, object] = {method.__name__: method for method in stand_ins}
    methods[upstream.RUNS_TRAINING] = partial(run_at_saved_version, keeper, getattr(trainer, upstream.RUNS_TRAINING))
    methods[upstream.SAVES_CHECKPOINT] = partial(keeper.save, getattr(trainer, upstream.SAVES_CHECKPOINT))
    if (count := getattr(trainer, "num_tokens", None)) is not None:  # transformers 4 reads a whole pass for this.
        methods["num_tokens"] = lambda _, *more: count(training.get_train_dataloader(), *more)
    return methods


class Attachment(NamedTuple):
    """What `attach` has put on a trainer. There is no `training` where the trainer keeps its own loader."""

    training: TrainingLoader | None
    checks: Checks | Unpadding | None


def attachment_of(trainer: Trainer) -> Attachment:
    callbacks = trainer.callback_handler.callbacks
    training = next((own.training for own in callbacks if isinstance(own, EpochKeeper)), None)
    return Attachment(training, next((own for own in callbacks if isinstance(own, (Checks, Unpadding))), None))


def detach(trainer: Trainer) -> None:
    for name, method in vars(trainer).pop(REPLACED, {}).items():
        del vars(trainer)[name]
        if method is not None:
            setattr(trainer, name, method)
    trainer.remove_callback(EpochKeeper)
    trainer.remove_callback(Checks)
    if isinstance(earlier := trainer.pop_callback(Unpadding), Unpadding):
        earlier.stop()
