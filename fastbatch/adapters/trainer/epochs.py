"""Telling the sampler each epoch, and checking that a resumed run can be the one that was stopped."""

from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerState, TrainingArguments

from fastbatch._core.plans import stream_key
from fastbatch.adapters.trainer.loaders import TrainingLoader, data_seed
from fastbatch.planning.cursor import State
from fastbatch.samplers.state import check_identity, identity_of

# Kept among the callbacks' states in trainer_state.json.
_STATE_NAME = "fastbatch"
_START_ANEW = "or pass ignore_data_skip=True to start the epoch anew"


class EpochKeeper(TrainerCallback):
    """Trainer's own ways of passing the epoch on do not reach a batch sampler after a resume, or on several ranks."""

    def __init__(self, training: TrainingLoader) -> None:
        self._training, self._epoch = training, 0

    def on_train_begin(self, args: TrainingArguments, state: Any, control: object, **_: object) -> None:
        draws, self._epoch = self._training.draws, 0
        if draws is None:
            return
        identity = identity_of(draws.planner)
        if args.world_size > 1 and any(other != identity for other in gather_object([identity])):
            raise ValueError(
                "The ranks have different lengths or seeds, so they would lose and repeat rows. If rows are cropped at "
                "random, pass attach a sampler made from their full lengths; if they are shuffled, give that a seed."
            )
        steps = max(-(-len(draws) // args.gradient_accumulation_steps), 1)
        self._epoch, steps_done = divmod(state.global_step, steps)
        layout = {"world_size": args.world_size, "gradient_accumulation_steps": args.gradient_accumulation_steps}
        saved = state.stateful_callbacks.get(_STATE_NAME)
        if state.global_step and not args.ignore_data_skip:
            if saved is not None:
                _check_saved(identity, saved, layout)
            elif steps_done:
                raise ValueError(
                    "This checkpoint was saved without fastbatch, and its step falls inside one of fastbatch's epochs, "
                    f"whose rows it has not seen in this order. Resume without attach, {_START_ANEW}."
                )
        # The place in the epoch follows from global_step, so only what the plan depends on is kept.
        state.stateful_callbacks[_STATE_NAME] = identity | layout

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: object, **_: object) -> None:
        draws, loader = self._training.draws, self._training.loader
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
