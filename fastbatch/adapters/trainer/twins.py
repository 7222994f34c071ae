"""Copies of a trainer that can be changed and trained, and leave no trace on it."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from transformers import TrainerControl

from fastbatch.adapters.trainer.attach import detach
from fastbatch.adapters.trainer.engines import updates_in_backward
from fastbatch.adapters.trainer.loss_trial import is_prepared_later
from fastbatch.adapters.trainer.traceless import gradients_preserved, memory_preserved, own_copy, preserved, traceless
from fastbatch.adapters.trainer.upstream import AUTOCAST_MARK, Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.collators.lineage import Lineage
from fastbatch.models.kinds import without_wrappers
from fastbatch.models.unpad import unpad

# For a loss that changes as training goes on.
_ASSUMED_STEPS = 1000


@contextmanager
def untouched(trainer: Trainer) -> Iterator[None]:
    """Puts back what twins share with the trainer: weights, random state, the collator and the accelerator."""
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
        for weight in filter(lambda own: own.requires_grad, models.parameters()):
            restoring.callback(weight.data.copy_, weight.data.to("cpu", copy=True))
        for owner in (*shared, trainer.accelerator, trainer.accelerator.gradient_state):
            restoring.enter_context(preserved(owner))
        restoring.enter_context(preserved(trainer, _data_of(trainer)))
        restoring.enter_context(traceless(models, trainer.args.device))
        restoring.enter_context(memory_preserved(trainer.model))
        restoring.enter_context(gradients_preserved(models))
        with torch.enable_grad():
            yield


def twin_of(trainer: Trainer) -> Trainer:
    """As it was before any `attach`, without callbacks. Its models are its own, but for their tensors."""
    twin, data = copy.copy(trainer), _data_of(trainer)
    copies = _sharing_tensors(trainer)
    for name, value in vars(trainer).items():
        if _models_in(value):
            try:
                vars(twin)[name] = copy.deepcopy(value, copies)
            except (TypeError, RuntimeError) as error:
                raise ValueError(
                    f"compare works on copies of trainer.{name}, which cannot be copied ({error}). "
                    "Take that attribute off the model while comparing."
                ) from error
        elif name not in data:
            vars(twin)[name] = own_copy(value)
    twin.args, twin.state, twin.control = copy.copy(trainer.args), copy.copy(trainer.state), TrainerControl()
    twin.state.max_steps, twin.state.epoch = twin.state.max_steps or _ASSUMED_STEPS, twin.state.epoch or 0.0
    twin.callback_handler = copy.copy(trainer.callback_handler)
    twin.callback_handler.callbacks = []
    detach(twin)
    vars(twin)["log"] = lambda *_, **__: None
    for model in _models_of(twin):
        unpad(model, method="off")
    twin.args.dataloader_persistent_workers = False
    return twin


def ready_to_train(twin: Trainer) -> nn.Module:
    """Does to its model what `train` would do first, and returns the model that steps are run on."""
    args, model = twin.args, without_wrappers(twin.model).train()
    # transformers 5.27 renames gradient checkpointing.
    name = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    if getattr(args, name):
        options = dict(getattr(args, f"{name}_kwargs") or {})
        of_layers = {own: options.pop(own) for own in ("every_n_layers", "offload") if own in options}
        enable = getattr(model, f"{name}_enable", None) or model.gradient_checkpointing_enable
        enable(options or None, **of_layers)
    if twin.accelerator.native_amp and not hasattr(model, AUTOCAST_MARK):
        vars(model)["forward"] = convert_outputs_to_fp32(twin.accelerator.autocast()(model.forward))
    return nn.DataParallel(twin.model) if args.n_gpu > 1 else twin.model


def idle_optimizer(twin: Trainer) -> torch.optim.Optimizer:
    """One like the trainer's, with a state of its own and a learning rate of zero."""
    given: Any = getattr(twin.optimizer, "optimizer", twin.optimizer)  # accelerate wraps it for training.
    if given is None:
        twin.create_optimizer()
        optimizer: Any = twin.optimizer
    else:
        shared = {id(weight): weight for group in given.param_groups for weight in group["params"]}
        optimizer = copy.deepcopy(given, shared | {id(given.state): defaultdict(dict)})
        # That copies only what every optimizer has. A scheduler's `step` would lead back to the given one.
        others = vars(given).keys() - {*vars(optimizer), "step"}
        vars(optimizer).update({name: own_copy(vars(given)[name]) for name in others})
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] and 0.0
    made: torch.optim.Optimizer = optimizer
    return made


def _parts_of_collators(collator: object, depth: int = 2) -> list[object]:
    """All that may count batches or hold a generator, also inside a function or an object that wraps a collator."""
    padder, masker, _ = parts_of(collator)
    counters = [own for own in getattr(masker, "__dict__", {}).values() if isinstance(own, Lineage)]
    held = [*getattr(collator, "__dict__", {}).values(), getattr(collator, "func", None)]
    if inspect.isfunction(collator):
        named = inspect.getclosurevars(collator)
        held += [*named.nonlocals.values(), *named.globals.values()]
    inner = [own for own in held if callable(own) and "Collat" in type(own).__name__] if depth else []
    wrapped = [part for own in inner for part in _parts_of_collators(own, depth - 1)]
    return [collator, padder, padder and padder.settings, masker, *counters, *wrapped]


def _data_of(trainer: Trainer) -> list[str]:
    return [name for name in vars(trainer) if "dataset" in name]


def _models_in(value: object) -> list[nn.Module]:
    held = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
    return [own for own in held if isinstance(own, nn.Module)]


def _models_of(trainer: Trainer) -> list[nn.Module]:
    """The trained one, and any reference model, teacher or loss."""
    return [model for value in vars(trainer).values() for model in _models_in(value)]


def _sharing_tensors(trainer: Trainer) -> dict[int, object]:
    """For `deepcopy`: what is not to be copied. A model of sentence-transformers holds its trainer and tokenizer."""
    tensors = (own for model in _models_of(trainer) for own in (*model.parameters(), *model.buffers()))
    others = trainer, trainer.processing_class, trainer.accelerator, trainer.train_dataset
    return {id(own): own for own in (*tensors, *others)}
