"""Copies of a trainer that can be changed and trained, and leave no trace on it."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import TrainerControl

from fastbatch.adapters.trainer.attach import detach
from fastbatch.adapters.trainer.engines import is_prepared_later, updates_in_backward
from fastbatch.adapters.trainer.profiles import modules_in
from fastbatch.adapters.trainer.restoring import (
    ASSUMED_STEPS,
    attributes_restored,
    gradients_restored,
    model_restored,
    private_copy,
    user_state_restored,
)
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.collators.lineage import Lineage
from fastbatch.common.passes import SharedEpoch
from fastbatch.models.unpad import unpad


@contextmanager
def trainer_restored(trainer: Trainer) -> Iterator[None]:
    """Puts back what its copies share with the trainer: weights, random state, the collator and the accelerator."""
    if trainer.args.world_size > 1 or is_prepared_later(trainer):
        raise ValueError(
            "compare runs in one process, without DDP, FSDP or DeepSpeed: a rank that ran out of memory would leave "
            "the others waiting. Start the script with plain python, on one device, with one rank's batch size. "
            "If the model does not fit there, load it with fewer layers."
        )
    if updates_in_backward(trainer):
        raise ValueError('compare cannot undo an optimizer that works in the backward pass. Use optim="adamw_torch".')
    models, shared = nn.ModuleList(_models_of(trainer)), _parts_of_collators(trainer.data_collator)
    with ExitStack() as restoring:
        for weight in filter(lambda weight: weight.requires_grad, models.parameters()):
            restoring.callback(weight.data.copy_, weight.data.to("cpu", copy=True))
        for owner in (*shared, trainer.accelerator, trainer.accelerator.gradient_state):
            restoring.enter_context(attributes_restored(owner))
        restoring.enter_context(attributes_restored(trainer, _data_of(trainer)))
        restoring.enter_context(model_restored(models, trainer.args.device))
        restoring.enter_context(user_state_restored(trainer.model))
        restoring.enter_context(gradients_restored(models))
        with torch.enable_grad():
            yield


def copy_of(trainer: Trainer) -> Trainer:
    """As it was before any `attach`, without callbacks. Its models are its own, but for their tensors."""
    copied, data = copy.copy(trainer), _data_of(trainer)
    copies = _sharing_tensors(trainer)
    for name, value in vars(trainer).items():
        if modules_in(value):
            try:
                vars(copied)[name] = copy.deepcopy(value, copies)
            except (TypeError, RuntimeError) as error:
                raise ValueError(
                    f"compare works on copies of trainer.{name}, which cannot be copied ({error}). "
                    "Take that attribute off the model while comparing."
                ) from error
        elif name not in data:
            vars(copied)[name] = private_copy(value)
    copied.args, copied.state, copied.control = copy.copy(trainer.args), copy.copy(trainer.state), TrainerControl()
    copied.state.max_steps, copied.state.epoch = copied.state.max_steps or ASSUMED_STEPS, copied.state.epoch or 0.0
    copied.callback_handler = copy.copy(trainer.callback_handler)
    copied.callback_handler.callbacks = []
    detach(copied)
    vars(copied)["log"] = lambda *_, **__: None
    for model in _models_of(copied):
        unpad(model, method="off")
    copied.args.dataloader_persistent_workers = False
    return copied


def idle_optimizer(copied: Trainer) -> torch.optim.Optimizer:
    """One like the trainer's, with a state of its own and a learning rate of zero."""
    given: Any = getattr(copied.optimizer, "optimizer", copied.optimizer)  # accelerate wraps it for training.
    if given is None:
        copied.create_optimizer()
        optimizer: Any = copied.optimizer
    else:
        shared = {id(weight): weight for group in given.param_groups for weight in group["params"]}
        optimizer = copy.deepcopy(given, shared | {id(given.state): defaultdict(dict)})
        # That copies only what every optimizer has. A scheduler's `step` would lead back to the given one.
        others = vars(given).keys() - {*vars(optimizer), "step"}
        vars(optimizer).update({name: private_copy(vars(given)[name]) for name in others})
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] and 0.0
    made: torch.optim.Optimizer = optimizer
    return made


def _parts_of_collators(collator: object, depth: int = 2) -> list[object]:
    """All that may count batches or hold a generator, also inside a function or an object that wraps a collator."""
    padder, masker, *_ = parts_of(collator)
    counters = [part for part in getattr(masker, "__dict__", {}).values() if isinstance(part, (Lineage, SharedEpoch))]
    held = [*getattr(collator, "__dict__", {}).values(), getattr(collator, "func", None)]
    if inspect.isfunction(collator):
        named = inspect.getclosurevars(collator)
        held += [*named.nonlocals.values(), *named.globals.values()]
    inner = [part for part in held if callable(part) and "Collat" in type(part).__name__] if depth else []
    wrapped = [part for wrapper in inner for part in _parts_of_collators(wrapper, depth - 1)]
    return [collator, padder, padder and padder.settings, masker, *counters, *wrapped]


def _data_of(trainer: Trainer) -> list[str]:
    return [name for name in vars(trainer) if "dataset" in name]


def _models_of(trainer: Trainer) -> list[nn.Module]:
    """The trained one, and any reference model, teacher or loss."""
    return [model for value in vars(trainer).values() for model in modules_in(value)]


def _sharing_tensors(trainer: Trainer) -> dict[int, object]:
    """For `deepcopy`: what is not to be copied. A model of sentence-transformers holds its trainer and tokenizer."""
    tensors = (tensor for model in _models_of(trainer) for tensor in (*model.parameters(), *model.buffers()))
    others = trainer, trainer.processing_class, trainer.accelerator, trainer.train_dataset
    return {id(shared): shared for shared in (*tensors, *others)}
