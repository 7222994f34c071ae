"""Moving batches to a device."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")


def with_tensors(value: Item, change: Callable[[torch.Tensor], torch.Tensor]) -> Item:
    """A copy of the same kind, whose tensors are changed at any depth."""
    found: Any = value
    if isinstance(value, torch.Tensor):
        found = change(value)
    elif isinstance(value, Mapping):
        found = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for name, own in value.items():
            found[name] = with_tensors(own, change)
    elif isinstance(value, (list, tuple)) and not all(isinstance(own, (str, int, float)) for own in value):
        items = [with_tensors(own, change) for own in value]
        kind: Any = type(value)
        # torch's own named tuples, which have `n_fields`, are made from a sequence.
        found = kind(*items) if hasattr(value, "__match_args__") and not hasattr(value, "n_fields") else kind(items)
    changed: Item = found
    return changed


def placed(batches: Iterable[Item], device: torch.device) -> Iterator[Item]:
    """On CUDA, each is pinned and copied on a stream of its own while the one before it is in use."""
    if device.type != "cuda":
        yield from (with_tensors(batch, lambda tensor: tensor.to(device)) for batch in batches)
        return
    copying, waiting = torch.cuda.Stream(device), []
    for batch in batches:
        with torch.cuda.stream(copying):
            waiting.append((with_tensors(batch, partial(_sent, device)), copying.record_event()))
        if len(waiting) > 1:
            yield _arrived(*waiting.pop(0), device)
    yield from (_arrived(*last, device) for last in waiting)


def _sent(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)


def _arrived(batch: Item, copied: torch.cuda.Event, device: torch.device) -> Item:
    using = torch.cuda.current_stream(device)
    using.wait_event(copied)

    def held(tensor: torch.Tensor) -> torch.Tensor:
        tensor.record_stream(using)  # Or its memory could go to a later copy while the model still reads it.
        return tensor

    return with_tensors(batch, held)
