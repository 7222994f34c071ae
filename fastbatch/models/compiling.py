"""Keeping what changes with each batch away from torch.compile, which would compile it anew each time."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., object])


def uncompiled(function: Function) -> Function:
    """Neither it nor anything that it calls is compiled."""
    return cast(Function, torch.compiler.disable(function))


def only_callees_compiled(function: Function) -> Function:
    return cast(Function, torch.compiler.disable(function, recursive=False))


def constant(function: Function) -> Function:
    """It is called while compiling, and its result stands in the graph."""
    return cast(Function, torch.compiler.assume_constant_result(function))


def is_recording() -> bool:
    """A trace or an export would keep one batch's layout for all."""
    tracing: Any = torch.jit
    return bool(tracing.is_tracing() or getattr(torch.compiler, "is_exporting", bool)())
