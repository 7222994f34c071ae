"""Putting stand-ins for some of its methods on a trainer, and taking them off again."""

from functools import partial

from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.epochs import EpochKeeper, run_at_saved_version
from fastbatch.adapters.trainer.evaluation import Evaluation
from fastbatch.adapters.trainer.loaders import TrainingLoader, measurer
from fastbatch.adapters.trainer.steps import WeightedSteps, loss_items
from fastbatch.adapters.trainer.unpadding import Unpadding
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.samplers.base import PlannedSampler, planner_of
from fastbatch.table.lengths import Measure
from fastbatch.table.row_source import NoLengths
from fastbatch.training.loading import is_stream

# Where a trainer keeps what the stand-ins replaced.
_REPLACED = "fastbatch_replaced"


def attach(trainer: Trainer, sampler: PlannedSampler | None, column: Measure, options: dict[str, object]) -> None:
    _refuse_other_sharding(trainer)
    planner = None if sampler is None else planner_of(sampler)
    only_unpads = options == {"strategy": "unpadded"} and column == "input_ids"
    # Raw rows may be a trainer's own to batch, as GRPO's prompts are.
    measuring = partial(measurer, trainer, column, not only_unpads and not _makes_own_batches(trainer))
    training = TrainingLoader(trainer, planner, measuring, options)
    unpadding = Unpadding(trainer, training) if training.strategy == "unpadded" else None
    plans = not (only_unpads and _has_own_batches(trainer))
    if plans and trainer.train_dataset is not None:
        try:
            training.get_train_dataloader()  # Bad options fail here, before the trainer has been changed.
        except NoLengths:
            if not only_unpads:
                raise
            plans = False

    _detach(trainer)
    methods: dict[str, object] = {}
    if plans:
        items = partial(loss_items, trainer) if unpadding is None else unpadding.loss_items
        evaluation = Evaluation(trainer, measuring, lambda: unpadding is None or unpadding.rows_may_move, items)
        steps = WeightedSteps(trainer, items)
        stand_ins = training.get_train_dataloader, steps.get_batch_samples, steps.training_step
        evaluating = evaluation.get_eval_dataloader, evaluation.get_test_dataloader, evaluation.evaluation_loop
        methods = {method.__name__: method for method in (*stand_ins, *evaluating)}
        methods[upstream.RUNS_TRAINING] = partial(
            run_at_saved_version, training, getattr(trainer, upstream.RUNS_TRAINING)
        )
        trainer.add_callback(EpochKeeper(training))
    if unpadding is not None:
        methods["compute_loss"] = unpadding.start()
        trainer.add_callback(unpadding)
    vars(trainer).update(methods, **{_REPLACED: {name: vars(trainer).get(name) for name in methods}})


def _detach(trainer: Trainer) -> None:
    for name, method in vars(trainer).pop(_REPLACED, {}).items():
        del vars(trainer)[name]
        if method is not None:
            setattr(trainer, name, method)
    trainer.remove_callback(EpochKeeper)
    if isinstance(earlier := trainer.pop_callback(Unpadding), Unpadding):
        earlier.stop()


def _makes_own_batches(trainer: Trainer) -> bool:
    replaced = vars(trainer) | vars(trainer).get(_REPLACED, {})
    names = "get_train_dataloader", upstream.MAKES_SAMPLER
    return any(replaced.get(name) or getattr(type(trainer), name) is not getattr(Trainer, name) for name in names)


def _has_own_batches(trainer: Trainer) -> bool:
    """Whether the trainer's batches are anything but shuffled rows, so that ours would change its training."""
    args, dataset = trainer.args, trainer.train_dataset
    groups = getattr(args, "train_sampling_strategy", "random") != "random" or getattr(args, "group_by_length", False)
    return _makes_own_batches(trainer) or groups or (dataset is not None and is_stream(dataset))


def _refuse_other_sharding(trainer: Trainer) -> None:
    if trainer.accelerator.split_batches:
        raise ValueError(
            "split_batches=True would cut batches that fastbatch has already dealt to ranks. "
            "Remove it from accelerator_config, and give the batch size per device."
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if getattr(parallelism, "non_data_parallel_size", 1) > 1 or trainer.get_tp_size() > 1:
        raise ValueError(
            "attach gives each rank its own rows, which tensor and context parallelism do not allow. "
            "Use fb.Collator alone, or a sampler with your data-parallel rank= and world_size=."
        )
