"""Copies of a trainer that can be changed and trained, and leave no trace on it."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch import nn
from transformers.trainer_utils import TrainerMemoryTracker

from fastbatch.adapters.trainer.attach import detach
from fastbatch.adapters.trainer.engines import is_prepared_later, updates_in_backward
from fastbatch.adapters.trainer.profiles import modules_in
from fastbatch.common.randomness import random_state_preserved
from fastbatch.comparing.restoring import private_copy, trainer_restored
from fastbatch.models.unpad import unpad
from fastbatch.streams.upstream import is_streaming_dataset
from fastbatch.training.collation import is_stream


def dataset_for_trials(trainer: Any) -> Any:
    """Gives the rows to train copies on. It refuses a trainer on which that would leave a trace."""
    if trainer.args.world_size > 1 or is_prepared_later(trainer):
        raise ValueError("compare runs in one process, without DDP, FSDP or DeepSpeed. Start it with plain python.")
    if updates_in_backward(trainer):
        raise ValueError('compare cannot undo an optimizer that works in the backward pass. Use optim="adamw_torch".')
    if is_streaming_dataset(dataset := trainer.train_dataset):
        with random_state_preserved():
            return list(islice(dataset, 4096))  # As many as `attach` groups at a time.
    if dataset is None or is_stream(dataset):
        raise ValueError("compare needs a train_dataset that it can read without loss, such as a list of some rows.")
    return dataset


@contextmanager
def trial_copy(trainer: Any, steps: int, is_stock: bool) -> Iterator[Any]:
    """Gives the trainer as it was before any `attach`, to train for some steps. It saves and reports nothing."""
    with trainer_restored(trainer, _models_of(trainer)):
        accelerator = trainer.accelerator
        if accelerator.scaler is not None:  # At float16's usual first scale, the first gradient would overflow.
            accelerator.scaler = copy.deepcopy(accelerator.scaler)
            accelerator.scaler.load_state_dict(accelerator.scaler.state_dict() | {"scale": 256.0})
        copied = _copy_of(trainer)
        copied.optimizer, copied.lr_scheduler = _optimizer_and_schedule_of(trainer)
        if copied.lr_scheduler is not None:  # The user's may refuse to go past its last step.
            copied.lr_scheduler.step = lambda *_: None
        off = "auto_find_batch_size", "dataloader_persistent_workers", "eval_on_start", "push_to_hub"
        vars(copied.args).update(dict.fromkeys(off, False), max_steps=steps)
        vars(copied).update(dict.fromkeys(["log", "save_model"], lambda *_, **__: None), model_init=None)
        for model in _models_of(copied) if is_stock else ():
            unpad(model, method="off")
        yield copied


def _copy_of(trainer: Any) -> Any:
    """Copies it without its callbacks. Its models are its own, but for their tensors."""
    copied, models = copy.copy(trainer), _models_of(trainer)
    # A model of sentence-transformers holds its trainer and tokenizer.
    others = trainer, trainer.processing_class, trainer.accelerator, trainer.train_dataset
    copies = {id(shared): shared for shared in (*models.parameters(), *models.buffers(), *others)}
    for name, value in vars(trainer).items():
        if modules_in(value):
            try:
                vars(copied)[name] = copy.deepcopy(value, copies)
            except (TypeError, RuntimeError) as error:
                raise ValueError(f"compare cannot copy trainer.{name} ({error}). Take that off the model.") from error
        elif isinstance(value, TrainerMemoryTracker):
            vars(copied)[name] = TrainerMemoryTracker(skip_memory_metrics=True)
    for name in ("args", "state", "control", "callback_handler"):
        vars(copied)[name] = copy.copy(vars(trainer)[name])
    copied.callback_handler.callbacks = []
    detach(copied)
    return copied


def _optimizer_and_schedule_of(trainer: Any) -> Any:
    """Copies those that the trainer was given, with an empty state."""
    if (given := getattr(trainer.optimizer, "optimizer", trainer.optimizer)) is None:  # accelerate wraps it.
        return None, None
    copies = {id(weight): weight for group in given.param_groups for weight in group["params"]}
    copies[id(given.state)] = defaultdict(dict)
    optimizer = copies[id(trainer.optimizer)] = copy.deepcopy(given, copies)
    # That copies only what every optimizer has. A scheduler's `step` would lead back to the given one.
    vars(optimizer).update({x: private_copy(vars(given)[x]) for x in vars(given).keys() - {*vars(optimizer), "step"}})
    return optimizer, copy.deepcopy(trainer.lr_scheduler, copies)


def _models_of(trainer: Any) -> nn.ModuleList:
    """Gives the trained one, and any reference model, teacher or loss."""
    return nn.ModuleList(model for value in vars(trainer).values() for model in modules_in(value))
