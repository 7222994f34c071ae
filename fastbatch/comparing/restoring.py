"""Leaving no trace on what a trainer shares with a copy that trains."""

import copy
import inspect
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from fastbatch.collators.kinds import parts_of
from fastbatch.collators.lineage import Lineage
from fastbatch.common.passes import SharedEpoch
from fastbatch.models.known.kinds import is_stock_head
from fastbatch.models.patching.scratch import random_state_kept


@contextmanager
def trainer_restored(trainer: Any, models: nn.Module) -> Iterator[None]:
    """Puts back what training changes in the trainer, its collator, the random state and these models' tensors.

    Meanwhile the lists, dicts and generators among their attributes are copies, which may be changed.
    """
    accelerator = trainer.accelerator
    with ExitStack() as restoring:
        restoring.enter_context(tensors_restored(_changing_tensors(trainer.model, models)))
        restoring.enter_context(random_state_kept(trainer.args.device))
        for owner in (trainer, accelerator, accelerator.gradient_state, *_parts_of_collators(trainer.data_collator)):
            attributes = getattr(owner, "__dict__", {})
            restoring.enter_context(patch.dict(attributes, private_copy(attributes)))
        yield


@contextmanager
def tensors_restored(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Puts back their values, from the host, and their gradients."""
    with ExitStack() as restoring:
        for tensor in tensors:
            # Through `data`, or a backward pass that is still due would object.
            restoring.callback(tensor.data.copy_, tensor.data.to("cpu", copy=True))
            restoring.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        yield


def _changing_tensors(trained: nn.Module, models: nn.Module) -> list[torch.Tensor]:
    """Finds the trainable weights, the frozen ones that may be a moving average of those, and the buffers."""
    tensors: list[torch.Tensor] = [weight for weight in models.parameters() if weight.requires_grad]
    frozen = [weight for weight in trained.parameters() if not weight.requires_grad]
    # A moving average is no larger than what it follows. The frozen base under an adapter is too large to copy.
    if sum(map(torch.numel, frozen)) * 2 <= sum(map(torch.numel, trained.parameters())):
        tensors += [weight for weight in frozen if type(weight) is nn.Parameter]
    # A matrix that a stock model keeps as a buffer is a table, or a quantized weight. No pass writes to those.
    stock = {buffer for module in models.modules() if is_stock_head(module) for buffer in module.buffers()}
    tensors += [buffer for buffer in models.buffers() if buffer.ndim < 2 or buffer not in stock]
    return [tensor for tensor in tensors if tensor.is_leaf and not tensor.is_inference()]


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


def private_copy(value: object) -> Any:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if type(value) in (np.random.Generator, np.random.RandomState, random.Random):
        return copy.deepcopy(value)
    if isinstance(value, torch.Tensor) and not value.requires_grad:
        return value.clone()
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = private_copy(item)
        return copied
    return copy.copy(value) if isinstance(value, (list, set, deque)) or type(value) is np.ndarray else value
