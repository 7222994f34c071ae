"""What a user's own layers and hooks do inside a backbone that its outputs do not show."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastbatch.common.nested import tensors_in
from fastbatch.common.overriding import all_overridden
from fastbatch.models import upstream
from fastbatch.models.call import Arguments
from fastbatch.models.kinds import is_stock_head
from fastbatch.models.shadow import is_blind
from fastbatch.models.snapshot import is_user_hook
from fastbatch.models.upstream import Forward

_LIBRARIES = "transformers", "torch", "peft", "liger_kernel"


def user_layers(backbone: nn.Module) -> list[nn.Module]:
    """Those that were put into one of transformers' backbones, and are no library's stand-in for a linear layer."""
    others = (part for part in backbone.modules() if type(part).__module__.partition(".")[0] not in _LIBRARIES)
    added = [part for part in others if part is not backbone and not hasattr(part, "in_features")]
    return added if is_stock_head(backbone) else []


def training_branch(backbone: nn.Module, run: Callable[[], object]) -> str:
    """Such as mixup. A check cannot take that branch, which may write its NaN into the layer's state."""
    layers = user_layers(backbone)
    for kind in dict.fromkeys(map(type, layers)):
        try:
            with all_overridden([layer for layer in layers if type(layer) is kind], training=_AskedIfTraining()):
                run()
        except _AskedIfTraining:
            return f"its {kind.__name__} does something else in training, which cannot be checked"
        except TypeError:  # It only hands the flag to torch's dropout.
            continue
    return ""


@contextmanager
def hooks_observed(model: nn.Module) -> Iterator[list[str]]:
    """Collects the layers whose hooks take values away, as for distillation. A hook that gives values back shows in
    the outputs. One that does neither, such as a counter, is called once and then spared the made-up rows."""
    readers: list[str] = []
    tables = [table for part in list(model.modules())[1:] for table in upstream.hooks_of(part)]
    hooks = [(table, key, hook) for table in tables for key, hook in table.items() if is_user_hook(hook)]
    with ExitStack() as stack:
        for table, key, hook in hooks:
            stack.callback(table.__setitem__, key, hook)
            table[key] = _ObservedHook(hook, readers)
        yield readers


class _AskedIfTraining(Exception):
    """Stands in a layer's `training`, and is raised when the layer branches on it."""

    def __bool__(self) -> bool:
        raise _AskedIfTraining


class _ObservedHook:
    def __init__(self, hook: Forward, readers: list[str]) -> None:
        self._hook, self._readers, self._is_idle = hook, readers, False

    def __call__(self, module: nn.Module, *given: object) -> Any:
        if self._is_idle:
            return None
        values = [x for _, x in tensors_in(given) if x.is_floating_point()]
        keepable = [*values, *(x for x in given if any(tensors_in(x)))] if values else []
        owners = list(map(sys.getrefcount, keepable))
        with _Use(values) as use:
            result = self._hook(module, *given)
        has_taken = use.has_taken_values()
        self._is_idle = result is None and not has_taken and bool(values)
        result = None if result is given[-1] else result
        if result is None and (has_taken or owners != list(map(sys.getrefcount, keepable))):
            self._readers.append(type(module).__name__)
        return result


class _Use(TorchFunctionMode):
    """Follows these tensors, and all that torch calls make of them."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._ids, self._made, self._have_left = set(map(id, tensors)), WeakValueDictionary[int, torch.Tensor](), False

    def has_taken_values(self) -> bool:
        """Whether values have left torch, were written into a tensor, or are in a result that is still held."""
        return self._have_left or len(self._made) > 0

    def __torch_function__(
        self, function: Forward, types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        result, given = function(*args, **kwargs or {}), {id(x) for _, x in tensors_in((args, kwargs))}
        if not is_blind(function) and given & {*self._ids, *self._made}:
            made = [x for _, x in tensors_in(result)]
            self._have_left |= not made or any(id(x) in given for x in made)
            self._made.update({id(x): x for x in made})
        return result
