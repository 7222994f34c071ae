"""What is unknown of the code that some modules run, at any time, for the price of comparing a few lists."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

from torch import nn

from fastbatch.models.known import table, upstream
from fastbatch.models.known.code import is_listed, name_of


class Snapshot:
    """Takes modules, each with what is unknown of it. That holds until `has_changed`, but hooks may come and go."""

    def __init__(self, modules: Iterable[tuple[nn.Module, str]]) -> None:
        verdicts = dict(modules)
        self.modules = list(verdicts)
        self.unknown_layer = next(filter(None, verdicts.values()), "")
        self._attributes = list(map(vars, self.modules))
        self._children = list(map(upstream.children_of, self.modules))
        self._classes: list[type[nn.Module]] = list(dict.fromkeys(map(type, self.modules)))
        self._as_it_was = list(map(dict, self._children)), self._code()
        self._hook_tables = upstream.hook_tables(self.modules)
        self._hooks: tuple[list[Any], list[Any]] = [], []

    def has_changed(self) -> bool:
        return (self._children, self._code()) != self._as_it_was

    def _code(self) -> object:
        held = [list(map(dict.get, self._attributes, repeat(name))) for name in ("forward", upstream.LOSS_FUNCTION)]
        return held, [kind.forward for kind in self._classes], list(map(type, self.modules))

    def hooks(self) -> list[Any]:
        return [hook for hooks in filter(None, self._hook_tables) for hook in hooks.values()]

    def unknown_hooks(self) -> list[Any]:
        if (hooks := self.hooks()) != self._hooks[0]:
            self._hooks = hooks, [hook for hook in hooks if not is_listed(hook, table.HOOKS)]
        return self._hooks[1]

    def unknown(self) -> str:
        """Names the first layer or hook that is not in the table of known code. Empty if there is none."""
        return self.unknown_layer or next((f"the hook {name_of(hook)}" for hook in self.unknown_hooks()), "")
