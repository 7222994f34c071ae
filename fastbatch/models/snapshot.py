"""Noticing that modules have changed, since a verdict holds only for the code that it was made on."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

from torch import nn

from fastbatch.models import upstream
from fastbatch.models.kinds import package_of

# Their hooks gather weights, record outputs or add noise, and none moves values between tokens.
_HARMLESS_HOOKS = "torch", "transformers", "accelerate", "deepspeed", "fastbatch"


class Snapshot:
    """The modules' children, hooks and classes, and the `forward` of each class and each module but the first."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        tables: list[dict[Any, Any]] = [table for part in modules for table in upstream.hooks_of(part)]
        tables += map(upstream.children_of, modules)
        self._tables = [table for table in tables if table]
        self._empty_tables = [table for table in tables if not table]
        self._attributes = list(map(vars, modules[1:]))
        self._classes: list[type[nn.Module]] = list(dict.fromkeys(map(type, modules)))
        self._as_it_was = [dict(table) for table in self._tables], self._code()

    def has_changed(self) -> bool:
        """Asked in every pass, so it compares tables and walks no modules."""
        return any(self._empty_tables) or (self._tables, self._code()) != self._as_it_was

    def _code(self) -> object:
        on_modules = list(map(dict.get, self._attributes, repeat("forward")))
        return on_modules, [kind.forward for kind in self._classes], list(map(type, self.modules))


def user_hooks(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, Callable[..., Any]]]:
    hooks = ((part, hook) for part in modules for table in upstream.hooks_of(part) for hook in table.values())
    return [(part, hook) for part, hook in hooks if is_user_hook(hook)]


def is_user_hook(hook: Callable[..., Any]) -> bool:
    return package_of(hook) not in _HARMLESS_HOOKS
