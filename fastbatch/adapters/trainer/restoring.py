"""Running a model for a trial, and leaving no trace of it."""

import copy
import inspect
import random
from collections import deque
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.collators.lineage import Lineage
from fastbatch.common.overriding import overridden
from fastbatch.common.passes import SharedEpoch
from fastbatch.models.checking.structure import is_rate
from fastbatch.models.known.kinds import backbones_of, is_sharded, is_stock_head
from fastbatch.models.patching.scratch import no_gradients, random_state_kept

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


@contextmanager
def trainer_restored(trainer: Trainer, models: nn.Module) -> Iterator[None]:
    """Puts back all that passes can change in the trainer, its collator and these models, but for trainable weights."""
    with ExitStack() as restoring:
        restoring.enter_context(_model_restored(models, trainer.args.device))
        restoring.enter_context(_user_state_restored(trainer.model))
        restoring.enter_context(_gradients_restored(models))
        restoring.enter_context(attributes_restored(trainer, [name for name in vars(trainer) if "dataset" in name]))
        for owner in _parts_of_collators(trainer.data_collator):
            restoring.enter_context(attributes_restored(owner))
        with torch.enable_grad():
            yield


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


@contextmanager
def _model_restored(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Runs without gradients. Modes, buffers and random state are put back afterwards."""
    with ExitStack() as restoring:
        # A matrix that a stock model keeps as a buffer is a table, or a quantized weight. No pass writes to those.
        stock = {part for module in model.modules() if is_stock_head(module) for part in module.modules()}
        for module in model.modules():
            restoring.callback(setattr, module, "training", module.training)
            for buffer in module.buffers(recurse=False):
                if not buffer.is_inference() and (buffer.ndim < 2 or module not in stock):
                    # Through `data`, or a backward pass that is still due would object.
                    restoring.callback(buffer.data.copy_, buffer.clone())
        with random_state_kept(device), no_gradients():
            yield


@contextmanager
def _user_state_restored(model: nn.Module) -> Iterator[None]:
    """Puts back what a user's `forward` remembers between steps: counters, queues, and moving averages of weights."""
    inside = {part for backbone in backbones_of(model) for part in backbone.modules()}
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    # A moving average is no larger than what it follows. The frozen base under an adapter is too large to copy.
    if is_sharded(model) or sum(map(torch.numel, frozen)) * 2 > sum(map(torch.numel, model.parameters())):
        frozen = []
    with ExitStack() as restoring:
        for weight in frozen:
            if type(weight) is nn.Parameter and not weight.is_inference():
                restoring.callback(lambda tensor, value: tensor.data.copy_(value), weight, weight.data.clone())
        for module in model.modules():
            if module not in inside and _may_be_the_users(module):
                restoring.enter_context(attributes_restored(module, _OF_EVERY_MODULE))
                for name, buffer in module.named_buffers(recurse=False):
                    restoring.callback(setattr, module, name, buffer)
        yield


@contextmanager
def _gradients_restored(model: nn.Module) -> Iterator[None]:
    """A loss that caches embeddings makes backward passes of its own."""
    gradients = [(weight, weight.grad) for weight in model.parameters()]
    for weight, _ in gradients:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in gradients:
            weight.grad = gradient


def train_without_dropout(model: nn.Module) -> None:
    """A backbone hands its mode to torch's functions, so all of it evaluates. A head may branch on its own."""
    model.train()
    dropouts = (part for part in model.modules() if "Dropout" in type(part).__name__)
    for part in (*dropouts, *(part for backbone in backbones_of(model) for part in backbone.modules())):
        part.training = False


@contextmanager
def rates_zeroed(model: nn.Module) -> Iterator[None]:
    """Turns dropout and noise off in training mode, which a model needs to checkpoint its activations."""
    with ExitStack() as restoring:
        for owner in (*model.modules(), *(part.config for part in model.modules() if hasattr(part, "config"))):
            numbers = [name for name, value in getattr(owner, "__dict__", {}).items() if type(value) is float]
            if rates := [name for name in numbers if is_rate(owner, name) and not isinstance(owner, nn.RReLU)]:
                restoring.enter_context(overridden(owner, **dict.fromkeys(rates, 0.0)))
        yield


def _may_be_the_users(module: nn.Module) -> bool:
    """FSDP's wrappers and quantized layers set themselves up in their first pass, which must not be half undone."""
    sources = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    return not isinstance(module, nn.Linear) and not sources <= {"torch", "transformers", "builtins"}


@contextmanager
def attributes_restored(owner: object, left_alone: Container[str] = ()) -> Iterator[None]:
    """Puts an object's attributes back afterwards, with what its lists, dicts and tensors held."""
    attributes = getattr(owner, "__dict__", {})
    before = dict(attributes)
    attributes.update({name: private_copy(value) for name, value in before.items() if name not in left_alone})
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del attributes[name]
        attributes.update(before)


def private_copy(value: object) -> object:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if type(value) in (np.random.Generator, np.random.RandomState, random.Random):
        return copy.deepcopy(value)
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = private_copy(item)
        return copied
    return copy.copy(value) if isinstance(value, (list, set, deque)) or type(value) is np.ndarray else value
