"""What a model returns: comparing it, and standing in for a cache that nobody asked for."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from fastbatch.models.call import Arguments


def with_fields(output: Any, **fields: Any) -> Any:
    """A `ModelOutput` made anew, which keeps its fields in their order and leaves out those that are None."""
    return type(output)(**{**output, **fields})


def agree(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Whether they have one shape, and differ by at most this share of the expected one's norm."""
    if actual.shape != expected.shape:
        return False
    actual, expected = actual.detach().float(), expected.detach().float()
    differences = torch.where(actual == expected, 0, actual - expected)  # Equal infinities have no difference.
    return bool(differences.norm() <= tolerance * expected.nan_to_num(0, 0, 0).norm())


_FIELDS = ("cache", "past_key_values", "cache_params")
# How far the hidden states of one model may differ with and without padding: in float32, and with fewer digits.
_SAME_PASS, _SAME_PASS_ROUNDED = 2e-4, 0.1


class CacheForm(NamedTuple):
    """The output's field that holds the cache, and the cache's public attributes."""

    field: str
    attributes: frozenset[str]


def cache_form(output: Any) -> CacheForm | None:
    field = next((name for name in output if name in _FIELDS), None)
    return field and CacheForm(field, frozenset(name for name in dir(output[field]) if not name.startswith("_")))


class DeferredCache:
    """Made if it is ever read. Without it, a decoding loop would pass None on, and silently lose its prompt."""

    def __init__(
        self, form: CacheForm, stock: Callable[..., Any], arguments: Arguments, hidden: torch.Tensor, mask: torch.Tensor
    ) -> None:
        """`hidden` is what the pass gave, by which a model that has changed since is known."""
        self._form, self._stock, self._has_gradients = form, stock, torch.is_grad_enabled()
        self._hidden, self._real = hidden.detach(), mask.ne(0)
        # A decoding loop may write the next token into the same tensors.
        reused = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor) and x.ndim == 2}
        self._arguments = arguments | {name: tensor.clone() for name, tensor in reused.items()}
        device = mask.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    @cached_property
    def made(self) -> Any:
        with torch.set_grad_enabled(self._has_gradients), torch.autocast(*self._autocast):
            output, real = self._stock(**self._arguments), self._real.to(self._hidden.device)
            is_exact = self._hidden.element_size() > 2 and not self._autocast[2] and self._hidden.is_cpu
            tolerance = _SAME_PASS if is_exact else _SAME_PASS_ROUNDED
            is_same = partial(agree, expected=output[0][real], tolerance=tolerance)
            # Under dropout no two passes agree, and any is as good as another.
            if not is_same(self._hidden[real]) and is_same(self._stock(**self._arguments)[0][real]):
                raise RuntimeError(
                    "An unpadded model makes its cache when that is first read, but its weights or adapters have "
                    "changed since the pass. Call it in evaluation mode with use_cache=True."
                )
        return output[self._form.field]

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
