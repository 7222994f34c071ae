"""The one line that puts fastbatch into a Trainer."""

from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer

from fastbatch.adapters.trainer import planning
from fastbatch.adapters.trainer.epochs import EpochKeeper
from fastbatch.adapters.trainer.evaluation import Evaluation
from fastbatch.adapters.trainer.loading import TrainerCollator, draw_loader, is_stream, stream_loader
from fastbatch.adapters.trainer.models import LossItems
from fastbatch.adapters.trainer.steps import WeightedSteps
from fastbatch.adapters.trainer.telling import tell
from fastbatch.adapters.trainer.unpadding import Unpadding, has_own_batches
from fastbatch.models.packing import PackingCollator, fit
from fastbatch.samplers.base import PlannedSampler, planner_of
from fastbatch.streams.batch_stream import BatchStream, layout_of
from fastbatch.table.source import NoLengths
from fastbatch.table.table import lengths_of
from fastbatch.table.upstream import version_of

_STREAM_OPTIONS = ("batch_size", "max_tokens", "buffer_size", "seed")


def attach(
    trainer: Trainer, sampler: PlannedSampler | None = None, *, column: str = "input_ids", **sampler_options: Any
) -> None:
    """Makes a `Trainer`, or a subclass, train and evaluate on batches of like length.

    Pass one of our samplers, or options for `BatchSampler` (for an iterable dataset, `BatchStream`). The
    batch size, seed and ranks are the trainer's. With `max_tokens` there is no batch size unless you pass one.
    `strategy="unpadded"` keeps random batches instead, and takes the padding out inside the model.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a transformers.Trainer, not {type(trainer).__name__}.")
    if sampler is not None and not isinstance(sampler, PlannedSampler):
        raise TypeError(
            f"sampler must be a BatchSampler, PackingSampler or ShapeSampler, not {type(sampler).__name__}."
        )
    if sampler is not None and sampler_options:
        raise ValueError(f"Pass a sampler or options for one, not both: give {list(sampler_options)} to the sampler.")
    _refuse_other_sharding(trainer)
    strategy = (
        sampler_options.get("strategy") if sampler is None else getattr(planner_of(sampler).spec, "strategy", None)
    )
    unpadding = Unpadding(trainer) if strategy == "unpadded" else None
    training: _Training | None = _Training(trainer, sampler, column, sampler_options, unpadding)
    only_unpads = unpadding is not None and len(sampler_options) == 1 and column == "input_ids"
    if only_unpads and has_own_batches(trainer):
        training = None
    elif training is not None and trainer.train_dataset is not None:
        try:
            training.get_train_dataloader()  # Bad options fail here, before the trainer has been changed.
        except NoLengths:
            if not only_unpads:
                raise
            training = None

    _detach(trainer)
    methods = {} if training is None else _planned_methods(trainer, training, column, unpadding)
    if unpadding is not None:
        methods["compute_loss"] = unpadding.start()
        trainer.add_callback(unpadding)
    vars(trainer).update(methods, _before_fastbatch={name: vars(trainer).get(name) for name in methods})


def _detach(trainer: Trainer) -> None:
    for name, method in vars(trainer).pop("_before_fastbatch", {}).items():
        del vars(trainer)[name]
        if method is not None:
            setattr(trainer, name, method)
    trainer.remove_callback(EpochKeeper)
    if isinstance(earlier := trainer.pop_callback(Unpadding), Unpadding):
        earlier.stop()


def _planned_methods(
    trainer: Trainer, training: "_Training", column: str, unpadding: Unpadding | None
) -> dict[str, Any]:
    loss_items = partial(LossItems, trainer) if unpadding is None else unpadding.loss_items
    steps = WeightedSteps(trainer, loss_items)
    evaluation = Evaluation(trainer, column, lambda: unpadding is None or unpadding.rows_may_move, loss_items)
    trainer.add_callback(training.epochs)
    return {
        "get_train_dataloader": training.get_train_dataloader,
        "get_batch_samples": steps.get_batch_samples,
        "training_step": steps.training_step,
        "get_eval_dataloader": evaluation.get_eval_dataloader,
        "get_test_dataloader": evaluation.get_test_dataloader,
        "evaluation_loop": evaluation.evaluation_loop,
    }


def _refuse_other_sharding(trainer: Any) -> None:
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


class _Training:
    """Stands in for `get_train_dataloader`."""

    def __init__(
        self,
        trainer: Any,
        sampler: PlannedSampler | None,
        column: str,
        options: dict[str, Any],
        unpadding: Unpadding | None,
    ) -> None:
        self._trainer, self._sampler, self._column, self._options = trainer, sampler, column, options
        self._unpadding = unpadding
        self.epochs = EpochKeeper()
        self._made_for: tuple[Any, ...] = ()

    def get_train_dataloader(self) -> DataLoader[Any]:
        trainer, args, dataset = self._trainer, self._trainer.args, self._trainer.train_dataset
        if dataset is None:
            raise ValueError("Training needs a train_dataset.")
        # A search for the batch size or other arguments changes these between runs.
        made_for = (
            id(dataset),
            None if is_stream(dataset) else len(dataset),
            version_of(dataset),
            trainer.data_collator,
            trainer._train_batch_size,
            args.gradient_accumulation_steps,
            planning.data_seed(args),
            [value for name, value in vars(args).items() if name.startswith("dataloader_")],
        )
        if made_for != self._made_for:
            if isinstance(trainer.data_collator, PackingCollator):
                fit(trainer.data_collator, trainer.model)
            self.epochs.loader = self._stream_loader(dataset) if is_stream(dataset) else self._planned_loader(dataset)
            self._made_for, self._dataset = made_for, dataset  # Held, so that its id is not used again.
        return self.epochs.loader

    def _planned_loader(self, dataset: Any) -> DataLoader[Any]:
        trainer, args = self._trainer, self._trainer.args
        self._check_options(planning.OPTIONS)
        if self._sampler is None:
            planner = planning.planner_from_options(trainer, self._column, self._options)
        else:
            planner = planning.planner_from_sampler(trainer, self._sampler)
        planning.check_agreement(planner, trainer.data_collator)
        if getattr(planner.spec, "strategy", None) == "split" and not getattr(args, "dataloader_in_order", True):
            raise ValueError('strategy="split" needs dataloader_in_order=True, or steps would trade their rows.')
        if len(dataset) and not planner.batches:
            raise ValueError(f"All {len(dataset):,} rows would be dropped. Use smaller batches, or turn drop_last off.")
        draws = planning.TrainingDraws(planner, args.process_index, args.gradient_accumulation_steps)
        if self._unpadding is not None:
            self._unpadding.plan_by(draws, planner.sizes if self._sampler else lengths_of(dataset, self._column))
        loader = draw_loader(trainer, dataset, draws, trainer.data_collator, training=True)
        if args.process_index == 0 and self._unpadding is None:
            tell(planning.describe(planner, draws.sampler, trainer.data_collator))
        return loader

    def _stream_loader(self, dataset: Any) -> DataLoader[Any]:
        trainer, args = self._trainer, self._trainer.args
        self._check_options(() if isinstance(dataset, BatchStream) else _STREAM_OPTIONS)
        if self._sampler is not None or args.max_steps <= 0:
            raise ValueError("An iterable dataset takes no sampler, and needs max_steps in the training arguments.")
        if not isinstance(dataset, BatchStream):
            planning.refuse_fixed_widths(trainer.data_collator, self._options.get("max_tokens"))
            options = planning.with_defaults(trainer, self._options)
            collator = TrainerCollator(trainer, trainer.data_collator, rows_are_pruned=False)
            dataset = BatchStream(
                dataset, collator, column=self._column, rank=args.process_index, world_size=args.world_size, **options
            )
        elif layout_of(dataset)[:2] != (args.process_index, args.world_size):
            raise ValueError("The BatchStream is not for this trainer's ranks. Pass its rows as train_dataset instead.")
        if args.process_index == 0:
            tell(f"fastbatch: grouping the stream by length, {layout_of(dataset)[2]:,} rows at a time")
        return stream_loader(trainer, dataset)

    def _check_options(self, known: tuple[str, ...]) -> None:
        if unknown := [name for name in self._options if name not in known]:
            raise TypeError(f"attach has no option {unknown[0]!r} for this dataset. It takes {list(known)}.")
