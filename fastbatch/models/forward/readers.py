"""Who gets a model's outputs, and the guard on those that unknown code gets."""

import sys
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import asdict, replace
from functools import partial, wraps
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import nn

from fastbatch._core.arguments import Array
from fastbatch.common.overriding import holding
from fastbatch.models.forward.needs import Caller, Options
from fastbatch.models.known import table, upstream
from fastbatch.models.known.call import Arguments, NoCache
from fastbatch.models.known.code import Snapshot
from fastbatch.models.known.head_rules import readers_in
from fastbatch.models.known.kinds import backbones_of
from fastbatch.models.layout.line import HostMask, select, to_device
from fastbatch.models.patching.compiling import is_tracing, only_callees_compiled, present_compiler, uncompiled
from fastbatch.models.patching.patch import ForwardPatch
from fastbatch.models.patching.scratch import is_scratch

_MARK, _ANY_CALLER, _COUNTING = "fastbatch_is_known_reader", Caller(), Lock()
# While one of the table's readers runs: its model.
_BEING_READ: ContextVar["Readers | None"] = ContextVar("being_read", default=None)


class Readers:
    """The layers and hooks that stand between a model's backbones and its caller."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._snapshot: Snapshot | None = None

    def snapshot(self) -> Snapshot:
        if self._snapshot is None or self._snapshot.has_changed():
            self._snapshot = Snapshot(readers_in(self.model, backbones_of(self.model)))
        return self._snapshot

    def unknown(self) -> str:
        return self.snapshot().unknown()


class CalledPatch(ForwardPatch):
    """The patch of a head or a backbone, which must know who calls it."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        self.options, self.name = options, type(module).__name__
        super().__init__(module)

    def forget(self) -> None:
        super().forget()
        # A trainer sets this during its passes. Replicas and backward passes have threads that no ContextVar reaches.
        self.trainer: Caller | None = None
        self._compiler: object = None
        # What `Savings` adds up, by its fields' names, and the tokens that kept their padding, by the reason.
        self.counts = Counter[object]()

    def count(self, module: nn.Module, numbers: dict[object, int]) -> None:
        if not is_scratch(module):
            with _COUNTING:  # Replicas run on several threads.
                self.counts.update(numbers)

    def stored_options(self) -> dict[str, object]:
        return asdict(self.options)

    @only_callees_compiled
    def run(self, module: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Any:
        return self._run(module, args, kwargs, present_compiler())

    @uncompiled
    def _run(self, module: nn.Module, args: tuple[object, ...], kwargs: Arguments, compiler: object) -> Any:
        if (arguments := self.by_name(args, kwargs)) is None or is_tracing():
            return self.stock(module, *args, **kwargs)
        for value in arguments.values():
            if type(value) is NoCache:
                value.refuse()
        caller, readers = self.trainer or _ANY_CALLER, _BEING_READ.get()
        if readers is not None and caller.unknown:
            caller = replace(caller, unknown=readers.unknown())
        # Dynamo stops compiling callees once the caller reaches its limit of recompilations. Ours have few sizes.
        self._compiler = compiler or self._compiler
        if compiler is False and self._compiler and not upstream.is_told_not_to_compile():
            compiler = self._compiler
        return self.forward(module, arguments, caller, compiler)

    def forward(self, module: nn.Module, arguments: Arguments, caller: Caller, compiler: object) -> Any:
        raise NotImplementedError


def let_readers_speak() -> None:
    """Wraps the table's readers, as far as the program has imported them, so that each says when it is the caller."""
    for module, name, method in table.READERS:
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and not hasattr(getattr(kind, method), _MARK):
            setattr(kind, method, _as_known_reader(kind, getattr(kind, method)))


def _as_known_reader(kind: type, method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def read(self: Any, *args: Any, **kwargs: Any) -> Any:
        # `encode` trims token embeddings by the mask, but hands on all its features if it is asked for no one value.
        is_known = type(self) is kind and kwargs.get("output_value", "") is not None and None not in args[1:]
        model = self if isinstance(self, nn.Module) else self.model
        with holding(_BEING_READ, Readers(model) if is_known else None):
            return method(self, *args, **kwargs)

    setattr(read, _MARK, True)
    return read


def guarded(padded: HostMask, name: str, reader: str) -> Callable[[torch.Tensor], None] | None:
    """Makes a hook for a (rows, width, ...) output, which raises if one of these places gets a gradient."""
    return partial(_guard, np.flatnonzero(padded), name, reader) if padded.any() else None


def _guard(places: Array, name: str, reader: str, gradient: torch.Tensor | None) -> None:
    if gradient is None:
        return
    pulls = select(gradient.flatten(0, 1), to_device(places, gradient.device))
    # An overflow in float16 gives NaN at every place, and is no reader.
    if pulls.nan_to_num_(0, 0, 0).any():
        raise RuntimeError(
            f"The loss reads {name}'s outputs at padded places, which an unpadded pass does not compute. No weight has "
            f"moved in this step. Mask those places in {reader}, or keep the padding: leave out force=True, or call "
            'fb.unpad(model, method="off").'
        )
