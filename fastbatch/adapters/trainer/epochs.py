"""Telling the sampler each epoch, and checking that a resumed run can be the one that was stopped."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from fastbatch._core.arguments import one_of
from fastbatch._core.overriding import overridden
from fastbatch._core.plans import stream_key
from fastbatch.adapters.trainer.loaders import TrainingLoader, data_seed
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cursor import State
from fastbatch.planning.spec import PLAN_VERSIONS
from fastbatch.samplers.state import check_identity, identity_of
from fastbatch.training.steps import StepWeights
from fastbatch.training.tracking import TrackingLoader

# Kept among the callbacks' states in trainer_state.json.
_STATE_NAME, _STREAMS = "fastbatch", "streams"
_START_ANEW = "or pass ignore_data_skip=True to start the epoch anew"


def run_at_saved_version(
    keeper: "EpochKeeper", run: Callable[..., object], *arguments: object, **options: Any
) -> object:
    """Stands in for Trainer's loop, which counts an epoch's steps before any callback sees the checkpoint."""
    trainer, training, keeper.saved_streams = keeper.trainer, keeper.training, None
    training.version = PLAN_VERSIONS[-1]
    if (checkpoint := options.get("resume_from_checkpoint")) and (
        path := Path(checkpoint, TRAINER_STATE_NAME)
    ).is_file():
        saved = (json.loads(path.read_text("utf-8")).get("stateful_callbacks") or {}).get(_STATE_NAME)
        # The first release saved nothing of a stream.
        version = saved.get("plan_version") if saved else 1 if training.draws is None else training.version
        training.version = one_of("The checkpoint is from a later fastbatch. Its plan_version", version, *PLAN_VERSIONS)
        if saved and _STREAMS in saved and not trainer.args.ignore_data_skip:
            training.forget()
            # The stream goes to its place by itself. The first callback ends this.
            keeper.skipping_nothing.enter_context(overridden(trainer.args, ignore_data_skip=True))
            keeper.saved_streams = saved[_STREAMS]
    training.loop_asks_next = True
    try:
        with keeper.skipping_nothing:
            return run(*arguments, **options)
    finally:
        training.loop_asks_next = False


class EpochKeeper(TrainerCallback):
    """Trainer's own ways of passing the epoch on do not reach a batch sampler after a resume, or on several ranks."""

    def __init__(self, trainer: Trainer, training: TrainingLoader, weights: StepWeights) -> None:
        self.trainer, self.training, self._weights, self._epoch = trainer, training, weights, 0
        self.skipping_nothing = ExitStack()
        # Each rank's place, until the first pass has taken it.
        self.saved_streams: list[State] | None = None

    def save(self, stock: Callable[..., object], *arguments: object, **options: object) -> object:
        """Stands in for the saving of a checkpoint."""
        loader, state = getattr(self.training, "loader", None), self.trainer.state
        if isinstance(loader, TrackingLoader) and _STATE_NAME in (saved := cast(State, state.stateful_callbacks)):
            saved[_STATE_NAME][_STREAMS] = gather_object([loader.state_dict()])
        return stock(*arguments, **options)

    def _resume_stream(self, loader: TrackingLoader, saved: list[State], args: TrainingArguments) -> None:
        if (len(saved), len(saved[0]["workers"])) != (args.world_size, max(args.dataloader_num_workers, 1)):
            raise ValueError(
                f"The checkpoint's stream was read by {len(saved)} ranks with {len(saved[0]['workers'])} workers each, "
                f"and others would get other rows. Resume with the same, {_START_ANEW}."
            )
        self._weights.last_batch, has_more = loader.resume(saved[args.process_index])
        # Trainer would take an empty pass for the end of training.
        self._epoch = saved[0]["epoch"] + 1
        if not any(gather_object([has_more])):
            loader.start(self._epoch)
            self._epoch += 1

    def on_train_begin(self, args: TrainingArguments, state: Any, control: object, **_: object) -> None:
        """It is the first callback, so that no other is given the loop's own loader."""
        draws, self._epoch, handler = self.training.draws, 0, vars(self.trainer.callback_handler)
        handler["train_dataloader"] = self.training.for_others
        self.skipping_nothing.close()
        if draws is None:
            loader = self.training.loader
            if (
                isinstance(loader, TrackingLoader)
                and args.world_size > 1
                and len({*gather_object([loader.first_rows()])}) > 1
            ):
                raise ValueError(
                    "The ranks' streams begin with different rows, so rows would be lost and repeated. Give every rank "
                    "the whole stream, with the same seed for any shuffling."
                )
            state.stateful_callbacks[_STATE_NAME] = {"plan_version": self.training.version}
            return
        identity = identity_of(draws.planner)
        if args.world_size > 1 and any(other != identity for other in gather_object([identity])):
            raise ValueError(
                "The ranks have different lengths or seeds, so they would lose and repeat rows. If rows are cropped at "
                "random, pass attach a sampler made from their full lengths; if they are shuffled, give that a seed."
            )
        if args.world_size > 1 and isinstance(spec := draws.planner.spec, BatchSpec) and spec.pass_cost is not None:
            # Ranks may count their shards of a model differently, and must all cut steps alike.
            agreed = replace(spec, pass_cost=max(gather_object([spec.pass_cost])))
            draws.plan_by(agreed.planner(draws.planner.sizes, args.world_size))
        steps = max(-(-len(draws) // args.gradient_accumulation_steps), 1)
        self._epoch, steps_done = divmod(state.global_step, steps)
        layout = {"world_size": args.world_size, "gradient_accumulation_steps": args.gradient_accumulation_steps}
        saved = state.stateful_callbacks.get(_STATE_NAME)
        if state.global_step and not args.ignore_data_skip:
            if saved is not None and "options" in saved:
                _check_saved(identity, saved, layout)
            elif steps_done:
                raise ValueError(
                    "This checkpoint was saved without fastbatch, and its step falls inside one of fastbatch's epochs, "
                    f"whose rows it has not seen in this order. Resume without attach, {_START_ANEW}."
                )
        # The place in the epoch follows from global_step, so only what the plan depends on is kept.
        state.stateful_callbacks[_STATE_NAME] = identity | layout

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: object, **_: object) -> None:
        draws, loader = self.training.draws, self.training.loader
        if isinstance(loader, TrackingLoader):
            if saved := self.saved_streams:
                self.saved_streams = None
                self._resume_stream(loader, saved, args)
                return
            loader.start(self._epoch)
        else:
            source: Any = loader.dataset if draws is None else draws.sampler
            source.set_epoch(self._epoch)
        assert loader.generator is not None
        loader.generator.manual_seed(stream_key(data_seed(args), self._epoch, args.process_index))
        self._epoch += 1


def _check_saved(identity: State, saved: State, layout: dict[str, int]) -> None:
    for name, value in layout.items():
        if saved.get(name) != value:
            raise ValueError(
                f"The checkpoint was saved with {name}={saved.get(name)}, not {value}, and Trainer would skip the "
                f"wrong rows. Resume with the same, {_START_ANEW}."
            )
    try:
        check_identity(saved, identity)
    except ValueError as error:
        raise ValueError(f"{error} In Trainer, ignore_data_skip=True does that.") from None
