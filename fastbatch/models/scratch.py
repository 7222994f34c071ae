"""A model that a check can run, and change, without anyone else seeing it."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fastbatch.common.overriding import all_overridden
from fastbatch.common.randomness import random_state_preserved
from fastbatch.models import upstream
from fastbatch.models.kinds import has_shards
from fastbatch.models.patch import runs_a_closure
from fastbatch.models.view import rebound

_MARK = "fastbatch_is_scratch"


def is_scratch(module: nn.Module) -> bool:
    return _MARK in vars(module)


@contextmanager
def scratch(model: nn.Module, device: torch.device) -> Iterator[Any]:
    """Gives modules of their own, in evaluation mode, around the model's very tensors. It runs without gradients.

    A model that no copy can stand for is run itself: sharded weights are gathered into the modules that own them,
    and a `forward` that is a closure leads back to its own module.
    """
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(no_gradients())
        if has_shards(model) or any(map(runs_a_closure, model.modules())):
            stack.enter_context(all_overridden(model.modules(), training=False, **{_MARK: True}))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield model
        else:
            yield _copy_of(model, {})


def _copy_of(module: Any, copies: dict[int, nn.Module]) -> Any:
    """Uncompiled, since a check's shapes would use up a layer's recompilations."""
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return module
    if upstream.COMPILED in upstream.children_of(module):
        return _copy_of(getattr(module, upstream.COMPILED), copies)
    if id(module) not in copies:
        twin = copies[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            is_table = type(value) in (dict, OrderedDict, list, set)
            vars(twin)[name] = copy.copy(value) if is_table else rebound(value, module, twin)
        vars(twin).update({"training": False, _MARK: True, upstream.COMPILED_CALL: None})
        children = upstream.children_of(twin)
        children.update({name: _copy_of(child, copies) for name, child in children.items()})
    return copies[id(module)]


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    devices = [] if device.type == "cpu" else [device]
    with random_state_preserved(), torch.random.fork_rng(devices, device_type=device.type):
        yield


@contextmanager
def no_gradients() -> Iterator[None]:
    """Also without autocast's cache: a weight that was cast here would get no gradient in the real pass either."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def own_graph() -> Iterator[None]:
    """Records gradients, also inside the caller's `no_grad`, `inference_mode` or checkpoint, and apart from them."""
    past_checkpoints = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), past_checkpoints:
        yield
