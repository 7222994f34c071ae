"""Telling the sampler each epoch, and checking that a resumed run can be the one that was stopped."""

from typing import Any

from accelerate.utils import gather_object
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from fastbatch._core.plans import stream_key
from fastbatch.adapters.trainer.planning import TrainingDraws, data_seed
from fastbatch.planning.cursor import State
from fastbatch.samplers.state import check_identity, identity_of

# Kept among the callbacks' states in trainer_state.json.
_STATE_NAME = "fastbatch"
_START_ANEW = "or pass ignore_data_skip=True to start the epoch anew"


class EpochKeeper(TrainerCallback):
    """Trainer's own ways of passing the epoch on do not reach a batch sampler after a resume, or on several ranks."""

    loader: DataLoader[Any]

    def __init__(self) -> None:
        self._epoch = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        draws: Any = self.loader.batch_sampler
        self._epoch = 0
        if not isinstance(draws, TrainingDraws):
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

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        draws: Any = self.loader.batch_sampler
        source: Any = draws.sampler if isinstance(draws, TrainingDraws) else self.loader.dataset
        source.set_epoch(self._epoch)
        assert self.loader.generator is not None
        self.loader.generator.manual_seed(stream_key(data_seed(args), self._epoch, args.process_index))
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
