"""A model that a check can run, and change, without anyone else seeing it."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from fastbatch.common.overriding import all_overridden, overridden
from fastbatch.common.randomness import random_state_preserved
from fastbatch.models.known import table, upstream
from fastbatch.models.known.code import is_known_class, is_listed
from fastbatch.models.known.kinds import has_shards
from fastbatch.models.patching.patch import runs_a_closure
from fastbatch.models.patching.view import rebound

_MARK = "fastbatch_is_scratch"
_OF_EVERY_MODULE = vars(nn.Module()).keys() - upstream.TENSOR_TABLES


def is_scratch(module: nn.Module) -> bool:
    return _MARK in vars(module)


@contextmanager
def scratch(model: nn.Module, device: torch.device, keeps_hooks: bool = False) -> Iterator[Any]:
    """Gives modules of their own, in evaluation mode, around the model's very weights. It runs without gradients.

    A model that no copy can stand for is run itself: sharded weights are gathered into the modules that own them,
    and a `forward` that is a closure leads back to its own module. A sharded one runs without the user's hooks,
    unless it `keeps_hooks`.
    """
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        # A weight that autocast had cast and cached here would get no gradient in the real pass either.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        twins: dict[int, Any] = {id(module): module for module in model.modules()}
        if (is_sharded := has_shards(model)) or any(map(runs_a_closure, model.modules())):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:
            model = _copy_of(model, twins := {})
        modules = list(model.modules())
        stack.enter_context(all_overridden(modules, training=False, **{_MARK: True}))
        in_training = [module for module in modules if is_listed(type(module), table.CHECKED_IN_TRAINING_MODE)]
        stack.enter_context(all_overridden(in_training, training=True))
        # A lookup under `max_norm` writes to the rows that it reads.
        stack.enter_context(all_overridden([x for x in modules if isinstance(x, nn.Embedding)], max_norm=None))
        for module in modules:
            if not is_known_class(module) and not is_sharded:
                state = {name: _private(x, twins) for name, x in vars(module).items() if name not in _OF_EVERY_MODULE}
                stack.enter_context(overridden(module, **state))
        for hooks in upstream.hook_tables(modules):
            for key, hook in hooks.items():
                if not is_listed(hook, table.HOOKS):
                    stack.callback(hooks.__setitem__, key, hook)
                    # Ranks that share weights must make the same passes, and a hook may be on one rank only.
                    hooks[key] = (lambda *_: None) if is_sharded and not keeps_hooks else _private(hook, twins)
        yield model


def _copy_of(module: Any, copies: dict[int, Any]) -> Any:
    """Copies the modules but not their tensors. It leaves out torch.compile, whose graphs a check would use up."""
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return module
    if upstream.COMPILED in upstream.children_of(module):
        return _copy_of(getattr(module, upstream.COMPILED), copies)
    if id(module) not in copies:
        twin = copies[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            is_table = type(value) in (dict, OrderedDict, list, set)
            vars(twin)[name] = copy.copy(value) if is_table else rebound(value, module, twin)
        vars(twin)[upstream.COMPILED_CALL] = None
        children = upstream.children_of(twin)
        children.update({name: _copy_of(child, copies) for name, child in children.items()})
    return copies[id(module)]


def _private(value: Any, copies: dict[int, Any], depth: int = 4) -> Any:
    """Copies a hook, or a layer's attribute, with the containers, tensors and objects that it could write to."""
    if id(value) in copies or not depth:
        return copies.get(id(value), value)
    inner, made = partial(_private, copies=copies, depth=depth - 1), value
    if type(value) is nn.Parameter:  # It stays one, so that the check still opens a gate that starts at zero.
        made = nn.Parameter(value.detach().clone(), value.requires_grad)
    elif type(value) is torch.Tensor:
        made = value.detach().clone()
    elif isinstance(value, MethodType):
        made = MethodType(inner(value.__func__), inner(value.__self__))
    elif isinstance(value, partial):
        made = partial(inner(value.func), *map(inner, value.args), **inner(value.keywords))
    elif isinstance(value, FunctionType) and not is_listed(value, table.FUNCTIONS):
        names = value.__globals__ | {k: inner(x) for k, x in value.__globals__.items() if k in value.__code__.co_names}
        with suppress(ValueError):  # A cell that is still empty.
            cells = tuple(CellType(inner(cell.cell_contents)) for cell in value.__closure__ or ())
            made = FunctionType(value.__code__, names, value.__name__, inner(value.__defaults__), cells)
            made.__kwdefaults__ = inner(value.__kwdefaults__)
    elif type(value) in (list, tuple):
        made = type(value)(map(inner, value))
    elif not isinstance(value, (type, FunctionType, torch.Tensor)):
        with suppress(TypeError, RuntimeError):  # Files, locks and Python's modules have no copy.
            made = copy.copy(value)
        if made is not value:
            held = made if isinstance(made, dict) else getattr(made, "__dict__", {})
            for key, item in list(held.items()):
                held[key] = inner(item)
    copies[id(value)] = made
    return made


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    devices = [] if device.type == "cpu" else [device]
    with random_state_preserved(), torch.random.fork_rng(devices, device_type=device.type):
        yield


@contextmanager
def own_graph() -> Iterator[None]:
    """Records gradients, also inside the caller's `no_grad`, `inference_mode` or checkpoint, and apart from them."""
    past_checkpoints = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), past_checkpoints:
        yield
