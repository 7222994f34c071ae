"""Decoders return a cache that nobody asked for. An unpadded pass has none, and makes it if it is ever read."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from fastbatch.models.call import Arguments

_FIELDS = ("cache", "past_key_values", "cache_params")


class CacheForm(NamedTuple):
    """The output's field that holds the cache, and the cache's public attributes."""

    field: str
    attributes: frozenset[str]


def cache_form(output: Any) -> CacheForm | None:
    field = next((name for name in output if name in _FIELDS), None)
    return field and CacheForm(field, frozenset(name for name in dir(output[field]) if not name.startswith("_")))


class DeferredCache:
    """Without it, a decoding loop would pass None on, and silently lose its prompt."""

    def __init__(
        self, form: CacheForm, stock: Callable[[Arguments], Any], arguments: Arguments, device: torch.device
    ) -> None:
        self._form, self._stock, self._has_gradients = form, stock, torch.is_grad_enabled()
        # A decoding loop may write the next token into the same tensors.
        self._arguments = {
            name: value.clone() if isinstance(value, torch.Tensor) and value.ndim == 2 else value
            for name, value in arguments.items()
        }
        self._autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    @cached_property
    def made(self) -> Any:
        with torch.set_grad_enabled(self._has_gradients), torch.autocast(*self._autocast):
            return self._stock(self._arguments)[self._form.field]

    def __getattr__(self, name: str) -> Any:
        # Libraries probe every output for attributes such as `dtype`, which must not cost a pass.
        if name.startswith("_") or name not in self._form.attributes:
            raise AttributeError(name)
        return getattr(self.made, name)

    def __len__(self) -> int:
        return len(self.made)

    def __iter__(self) -> Iterator[Any]:
        yield from self.made

    def __getitem__(self, layer: int) -> Any:
        return self.made[layer]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is the real cache, not another copy of the model."""
        return self.made.__reduce_ex__(protocol)
