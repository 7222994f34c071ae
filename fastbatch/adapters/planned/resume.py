"""Telling the sampler each epoch, and checking that a resumed run can be the one that was stopped."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, cast

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerState, TrainingArguments

from fastbatch._core.arguments import one_of
from fastbatch._core.plans import stream_key
from fastbatch.adapters.planned.loaders import TrainLoaders, data_seed
from fastbatch.adapters.trainer.checkpoints import STATE_NAME, STEP, saved_plan
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.overriding import overridden
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cursor import State
from fastbatch.planning.planner import PLAN_VERSIONS
from fastbatch.samplers.state import check_contents, check_identity, identity_of
from fastbatch.table.contents import Contents
from fastbatch.training.contents import require_same_rows
from fastbatch.training.planning import capacity_of
from fastbatch.training.stream_loader import StreamLoader
from fastbatch.training.weights import StepWeights

_STREAMS = "streams"
_START_ANEW = "or pass ignore_data_skip=True to start the epoch anew"
_RESUME_AS_BEGUN = f"Resume as the run began, such as under fb.attach(trainer) with no option, {_START_ANEW}."


class Resuming(TrainerCallback):
    """Trainer's own ways of passing the epoch on do not reach a batch sampler after a resume, or on several ranks."""

    def __init__(self, trainer: Trainer, loaders: TrainLoaders, weights: StepWeights) -> None:
        self._trainer, self.loaders, self._weights, self._epoch = trainer, loaders, weights, 0
        self._skipping_nothing = ExitStack()
        self._saved: State | None = None
        # Each rank's place, until the first pass has taken it.
        self._saved_streams: list[State] | None = None

    @contextmanager
    def from_checkpoint(self, checkpoint: str | None) -> Iterator[None]:
        """Around a run, which has the plans of the version that its checkpoint names."""
        args, loaders = self._trainer.args, self.loaders
        self._saved = saved = saved_plan(checkpoint)
        # The first release saved nothing of a stream.
        unnamed = 1 if checkpoint and loaders.batches is None else PLAN_VERSIONS[-1]
        version: Any = saved.get("plan_version") if saved else unnamed
        loaders.version = one_of("The checkpoint is from a later fastbatch. Its plan_version", version, *PLAN_VERSIONS)
        self._saved_streams = saved.get(_STREAMS) if saved and not args.ignore_data_skip else None
        with self._skipping_nothing, overridden(loaders, loop_asks_next=True):
            if self._saved_streams:
                loaders.forget()
                # The stream goes to its place by itself. The first callback ends this.
                self._skipping_nothing.enter_context(overridden(args, ignore_data_skip=True))
            yield

    def save(self, stock: Callable[..., object], *arguments: object, **options: object) -> object:
        """Stands in for the saving of a checkpoint."""
        loader, state = getattr(self.loaders, "loader", None), self._trainer.state
        if isinstance(loader, StreamLoader) and STATE_NAME in (saved := cast(State, state.stateful_callbacks)):
            saved[STATE_NAME][_STREAMS] = gather_object([loader.state_dict()])
        return stock(*arguments, **options)

    def _resume_stream(self, loader: StreamLoader, saved: list[State], args: TrainingArguments) -> None:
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
        batches, self._epoch, handler = self.loaders.batches, 0, vars(self._trainer.callback_handler)
        handler["train_dataloader"] = self.loaders.for_others
        self._skipping_nothing.close()
        skips_rows, saved = state.global_step and not args.ignore_data_skip, self._saved
        named = {"loss_mean": self.loaders.choice.loss_mean}
        if batches is None:
            loader = self.loaders.loader
            if isinstance(loader, StreamLoader) and args.world_size > 1:
                require_same_rows(loader.first_rows(), "Give every rank the whole stream")
            if skips_rows and saved is None and not self._has_trained_on_stream(state):
                raise ValueError(
                    "This checkpoint was not saved on these batches of the stream, so rows would be lost and repeated. "
                    f"{_RESUME_AS_BEGUN}"
                )
            state.stateful_callbacks[STATE_NAME] = {"plan_version": self.loaders.version, **named}
            return
        identity = identity_of(batches.planner)
        if args.world_size > 1 and any(other != identity for other in gather_object([identity])):
            raise ValueError(
                "The ranks have different lengths or seeds, so they would lose and repeat rows. If rows are cropped at "
                "random, pass attach a sampler made from their full lengths; if they are shuffled, give that a seed."
            )
        if args.world_size > 1:
            require_same_rows(self.loaders.contents, "Give every rank the whole train_dataset")
        if args.world_size > 1 and isinstance(spec := batches.planner.spec, BatchSpec) and spec.pass_cost is not None:
            # Ranks may count their shards of a model differently, and must all cut steps alike.
            agreed = replace(spec, pass_cost=max(gather_object([spec.pass_cost])))
            batches.plan_by(agreed.planner(batches.planner.sizes, args.world_size))
        steps = max(-(-len(batches) // args.gradient_accumulation_steps), 1)
        self._epoch, steps_done = divmod(state.global_step, steps)
        layout = {"world_size": args.world_size, "gradient_accumulation_steps": args.gradient_accumulation_steps}
        if skips_rows:
            if saved is not None and "options" in saved:
                _check_saved(identity, self.loaders.contents, saved, layout)
            elif steps_done:
                raise ValueError(
                    "This checkpoint was saved on the trainer's own batches, and falls inside an epoch, so rows would "
                    f"be lost and repeated. {_RESUME_AS_BEGUN}"
                )
        # The place in the epoch follows from global_step, so only what the plan depends on is kept.
        more = {"deals_rows": self.loaders.choice.deals_rows, "contents": self.loaders.contents}
        state.stateful_callbacks[STATE_NAME] = identity | layout | more | named

    def _has_trained_on_stream(self, state: TrainerState) -> bool:
        """Only the count of operations tells the first release's checkpoints from those of a trainer's own batches."""
        trainer, count = self._trainer, state.global_step * self._trainer.args.gradient_accumulation_steps
        per_batch = [trainer.floating_point_ops(batch) for batch in islice(self.loaders.for_others, count)]
        operations = gather_object(per_batch)
        # Batches of one shape count the same whatever their rows. Only packs have no other likely maker.
        is_telling = len(set(operations)) > 1 or capacity_of(trainer.data_collator) is not None
        return is_telling and math.isclose(sum(operations), state.total_flos, rel_tol=1e-6)

    def on_step_end(self, args: TrainingArguments, state: Any, control: object, **_: object) -> None:
        state.stateful_callbacks[STATE_NAME][STEP] = state.global_step

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: object, **_: object) -> None:
        batches, loader = self.loaders.batches, self.loaders.loader
        if isinstance(loader, StreamLoader):
            if saved := self._saved_streams:
                self._saved_streams = None
                self._resume_stream(loader, saved, args)
                return
            loader.start(self._epoch)
        else:
            source: Any = loader.dataset if batches is None else batches.sampler
            source.set_epoch(self._epoch)
        assert loader.generator is not None
        loader.generator.manual_seed(stream_key(data_seed(args), self._epoch, args.process_index))
        self._epoch += 1


def _check_saved(identity: State, contents: Contents, saved: State, layout: dict[str, int]) -> None:
    for name, value in layout.items():
        if saved.get(name) != value:
            raise ValueError(
                f"The checkpoint was saved with {name}={saved.get(name)}, not {value}, and Trainer would skip the "
                f"wrong rows. Resume with the same, {_START_ANEW}."
            )
    try:
        check_identity(saved, identity)
        check_contents(saved, contents)
    except ValueError as error:
        raise ValueError(f"{error} In Trainer, ignore_data_skip=True starts the epoch anew.") from None
