"""Sparing Trainer two walks over all modules for each micro-batch. Under LoRA they take longer than a replayed pass."""

from collections.abc import Callable
from itertools import repeat
from typing import Any

from torch import nn

from fastbatch.models.known import upstream
from fastbatch.models.known.code import is_known_function


class Walks:
    """Stands in for two methods of one model, for as long as it `is_of` that."""

    def __init__(self, model: nn.Module) -> None:
        self._model, modules = model, list(model.modules())
        self._children, self._attributes = list(map(upstream.children_of, modules)), list(map(vars, modules))
        self._as_they_were = list(map(dict, self._children))
        self._only_sets_modes = all(is_known_function(kind.train) for kind in {type(part) for part in modules})
        self._tables = list(filter(None, (held[upstream.TENSOR_TABLES[0]] for held in self._attributes)))
        self._counted: tuple[object, int] = None, 0

    def is_of(self, model: nn.Module) -> bool:
        return model is self._model and self._children == self._as_they_were

    def train(self, stock: Callable[..., nn.Module], mode: bool = True) -> nn.Module:
        is_done = mode and self._only_sets_modes and False not in map(dict.get, self._attributes, repeat("training"))
        return self._model if is_done else stock(mode)

    def num_parameters(self, stock: Callable[..., int], **options: Any) -> int:
        asked = options, [weight is None or weight.numel() for table in self._tables for weight in table.values()]
        if asked != self._counted[0] or options.get("only_trainable"):
            self._counted = asked, stock(**options)
        return self._counted[1]
