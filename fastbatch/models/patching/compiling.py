"""Keeping what changes with each batch away from torch.compile, which would compile it anew each time."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from fastbatch.common.nested import tensors_in
from fastbatch.models.known import upstream

Function = TypeVar("Function", bound=Callable[..., object])
# For a ladder's sizes, in training and in evaluation.
_GRAPHS = 64


def uncompiled(function: Function) -> Function:
    """Keeps the function, and all that it calls, from being compiled."""
    return cast(Function, torch.compiler.disable(function))


def only_callees_compiled(function: Function) -> Function:
    return cast(Function, torch.compiler.disable(function, recursive=False))


def constant(function: Function) -> Function:
    """Has the function called while compiling, so that its result stands in the graph."""
    return cast(Function, torch.compiler.assume_constant_result(function))


def is_tracing() -> bool:
    """Whether a trace, an export or torch.func runs. The first two would keep one batch's layout for all."""
    jit: Any = torch.jit
    return bool(jit.is_tracing() or getattr(torch.compiler, "is_exporting", bool)() or upstream.is_transforming())


def let_vary(tensor: torch.Tensor) -> None:
    """Lets one graph serve any number of rows and any width."""
    for axis in range(min(tensor.ndim, 2)):
        upstream.mark_dynamic(tensor, axis)


class VaryingSizes:
    """Lets a size vary once it has, as torch.compile does unless it is told `dynamic=False`."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, int], int | None] = {}

    def mark(self, values: object) -> None:
        for name, tensor in tensors_in(values):
            for axis, size in enumerate(tensor.shape):
                if self._first.setdefault((name, axis), size) != size:
                    self._first[name, axis] = None
                    upstream.mark_dynamic(tensor, axis)


@only_callees_compiled
def present_compiler() -> object:
    """Gives what compiles this thread: None outside torch.compile, and False where it makes no more graphs."""
    compiler = upstream.set_compiler(None)
    upstream.set_compiler(compiler)
    return compiler


def run_under(compiler: Any, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Calls a function from uncompiled code, under a `present_compiler` that may make more than its usual 8 graphs."""
    if compiler is None:
        return function(*args, **kwargs)
    with upstream.graphs_allowed(_GRAPHS):
        before = upstream.set_compiler(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            upstream.set_compiler(before)
