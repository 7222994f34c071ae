"""Running a model for a trial, and leaving no trace of it."""

import copy
import random
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from fastbatch._core.randomness import random_state_preserved
from fastbatch.models.kinds import backbones_of, is_sharded

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


@contextmanager
def traceless(model: nn.Module, device: torch.device, in_eval: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Runs without gradients. Modes, buffers and random state are put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(module, name, buffer) for module, _ in modes for name, buffer in module.named_buffers(recurse=False)]
    values = [buffer.clone() for _, _, buffer in buffers]
    caches_casts = torch.is_autocast_cache_enabled()
    # A weight that autocast cast without a gradient would get none in the real pass either.
    torch.set_autocast_cache_enabled(False)
    for module in in_eval:
        module.training = False
    try:
        devices = [] if device.type == "cpu" else [device]
        eager = torch.compiler.set_stance("force_eager")  # A trial's shapes would use up a layer's recompilations.
        with random_state_preserved(), torch.random.fork_rng(devices, device_type=device.type), torch.no_grad(), eager:
            yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
        for module, training in modes:
            module.training = training
        for (module, name, buffer), value in zip(buffers, values, strict=True):
            if getattr(module, name) is buffer and not buffer.is_inference():
                buffer.data.copy_(value)  # Through `data`, or a backward pass that is still due would object.


@contextmanager
def memory_preserved(model: nn.Module) -> Iterator[None]:
    """Puts back what a user's `forward` remembers between steps: counters, queues, and moving averages of weights."""
    inside = {part for backbone in backbones_of(model) for part in backbone.modules()}
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    # A moving average is no larger than what it follows. The frozen base under an adapter is too large to copy.
    if is_sharded(model) or sum(map(torch.numel, frozen)) * 2 > sum(map(torch.numel, model.parameters())):
        frozen = []
    with ExitStack() as restoring:
        for weight in frozen:
            if type(weight) is nn.Parameter and not weight.is_inference():
                restoring.callback(lambda own, value: own.data.copy_(value), weight, weight.data.clone())
        for module in model.modules():
            if module not in inside and _may_be_the_users(module):
                restoring.enter_context(preserved(module, _OF_EVERY_MODULE))
                for name, buffer in module.named_buffers(recurse=False):
                    restoring.callback(setattr, module, name, buffer)
        yield


@contextmanager
def gradients_preserved(model: nn.Module) -> Iterator[None]:
    """A loss that caches embeddings makes backward passes of its own."""
    gradients = [(weight, weight.grad) for weight in model.parameters()]
    for weight, _ in gradients:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in gradients:
            weight.grad = gradient


def _may_be_the_users(module: nn.Module) -> bool:
    """FSDP's wrappers and quantized layers set themselves up in their first pass, which must not be half undone."""
    sources = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    return not isinstance(module, nn.Linear) and not sources <= {"torch", "transformers", "builtins"}


@contextmanager
def preserved(owner: object, left_alone: Container[str] = ()) -> Iterator[None]:
    """Puts an object's attributes back afterwards, with what its lists, dicts and tensors held."""
    attributes = getattr(owner, "__dict__", {})
    before = dict(attributes)
    attributes.update({name: own_copy(value) for name, value in before.items() if name not in left_alone})
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del attributes[name]
        attributes.update(before)


def own_copy(value: object) -> object:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if type(value) in (np.random.Generator, np.random.RandomState, random.Random):
        return copy.deepcopy(value)
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = own_copy(item)
        return copied
    return copy.copy(value) if isinstance(value, (list, set, deque)) or type(value) is np.ndarray else value


@contextmanager
def own_graph() -> Iterator[None]:
    """Records gradients, also inside the caller's `no_grad`, `inference_mode` or checkpoint, and apart from them."""
    past_checkpoints = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), past_checkpoints:
        yield
