"""Sparing the host some work of Trainer, PEFT and TRL, which on a GPU can take longer than an unpadded pass.

They walk over all modules several times for each micro-batch, and stock collators make their tensors slowly.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import repeat
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from transformers import BatchEncoding

from fastbatch.common.overriding import overridden
from fastbatch.models.known import upstream
from fastbatch.models.known.code import is_known_function
from fastbatch.models.known.kinds import is_pretrained


class Walks:
    """Stands in for methods of one model, until it `has_changed`. Each gets the stock method, and gives its result."""

    def __init__(self, model: nn.Module) -> None:
        self._model, modules = model, list(model.modules())
        self._children, self._attributes = list(map(upstream.children_of, modules)), list(map(vars, modules))
        self._as_they_were = list(map(dict, self._children))
        self._only_sets_modes = all(is_known_function(kind.train) for kind in {type(part) for part in modules})
        self._tables = list(filter(None, (held[upstream.TENSOR_TABLES[0]] for held in self._attributes)))
        # Walks begin at the transformers model, or at one of its wrappers, which come just before it.
        self._roots = modules[: next((i for i, part in enumerate(modules) if is_pretrained(part)), 0) + 1]
        self._results: dict[object, tuple[object, Any]] = {}

    def __getstate__(self) -> dict[str, object]:
        """A model that is copied or pickled in a step takes its stand-ins along. Those then call the stock methods."""
        return {"_roots": []}

    def has_changed(self) -> bool:
        return self._children != self._as_they_were

    @contextmanager
    def spared(self, *names: str) -> Iterator[None]:
        """Puts these methods in the place of the model's own."""
        with ExitStack() as stack:
            for root in self._roots:
                # The module comes first, so that a copy of it can be bound in its place.
                methods = {name: partial(self._call, root, name) for name in names if _inherits(root, name)}
                stack.enter_context(overridden(root, **methods))
            yield

    def _call(self, module: nn.Module, name: str, /, *args: object, **options: object) -> Any:
        stock = partial(getattr(module.__class__, name), module, *args, **options)
        return stock() if args or module not in self._roots else getattr(self, name)(module, stock, **options)

    def _remembered(self, question: object, state: object, walk: Callable[[], Any]) -> Any:
        """Walks again only if the `state` that the answer depends on is another."""
        if question not in self._results or self._results[question][0] != state:
            self._results[question] = state, walk()
        return self._results[question][1]

    def train(self, module: nn.Module, stock: Callable[[], nn.Module], mode: bool = True) -> nn.Module:
        is_done = mode and self._only_sets_modes and False not in map(dict.get, self._attributes, repeat("training"))
        return module if is_done else stock()

    def num_parameters(self, module: nn.Module, stock: Callable[[], int], **options: Any) -> Any:
        sizes = [weight is None or weight.numel() for table in self._tables for weight in table.values()]
        return stock() if options.get("only_trainable") else self._remembered((module, *options.items()), sizes, stock)

    def named_modules(self, module: nn.Module, stock: Callable[[], Iterator[object]], **options: Any) -> Any:
        if "memo" in options or self.has_changed():
            return stock()
        return iter(self._remembered((module, "modules", *options.items()), None, lambda: list(stock())))

    def get_model_status(self, module: nn.Module, stock: Callable[[], object]) -> Any:
        """Serves only PEFT's `disable_adapter`, which reads no more of the status than whether adapters are on."""
        are_off = list(map(dict.get, self._attributes, repeat(upstream.ADAPTER_SETTINGS[0])))
        return self._remembered((module, "status"), are_off, stock)


def _inherits(module: nn.Module, name: str) -> bool:
    return name not in vars(module) and hasattr(type(module), name)


def quick_tensors() -> AbstractContextManager[object]:
    """Has tokenizers make the same tensors through NumPy, which reads rows of ids much faster than torch does."""
    stock = BatchEncoding.convert_to_tensors

    def convert_to_tensors(batch: Any, tensor_type: Any = None, prepend_batch_axis: bool = False) -> Any:
        for name, rows in batch.items() if tensor_type == "pt" and not prepend_batch_axis else ():
            if type(rows) is list and rows and type(rows[0]) is list:
                with suppress(ValueError):  # The stock method says what is wrong with uneven rows.
                    if (array := np.array(rows)).dtype == np.int64:
                        batch[name] = torch.from_numpy(array)
        return stock(batch, tensor_type, prepend_batch_axis)

    return patch.object(BatchEncoding, "convert_to_tensors", convert_to_tensors)
