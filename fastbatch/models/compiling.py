"""Keeping what changes with each batch away from torch.compile, which would compile it anew each time."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from fastbatch.models import upstream

Function = TypeVar("Function", bound=Callable[..., object])


def uncompiled(function: Function) -> Function:
    """Neither it nor anything that it calls is compiled."""
    return cast(Function, torch.compiler.disable(function))


def only_callees_compiled(function: Function) -> Function:
    return cast(Function, torch.compiler.disable(function, recursive=False))


def constant(function: Function) -> Function:
    """It is called while compiling, and its result stands in the graph."""
    return cast(Function, torch.compiler.assume_constant_result(function))


def is_tracing() -> bool:
    """A trace or an export would keep one batch's layout for all, and torch.func's tensors have no values to read."""
    jit: Any = torch.jit
    return bool(jit.is_tracing() or getattr(torch.compiler, "is_exporting", bool)() or upstream.is_transforming())
