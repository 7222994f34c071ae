"""Moving batches to a device."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from fastbatch.common.nested import Nested, mapped


def on_device(batches: Iterable[Nested], device: torch.device) -> Iterator[Nested]:
    """On CUDA, each is pinned and copied on a stream of its own while the one before it is in use."""
    if device.type != "cuda":
        yield from (mapped(batch, lambda tensor: tensor.to(device)) for batch in batches)
        return
    copying, waiting = torch.cuda.Stream(device), []
    for batch in batches:
        with torch.cuda.stream(copying):
            waiting.append((mapped(batch, partial(_sent, device)), copying.record_event()))
        if len(waiting) > 1:
            yield _arrived(*waiting.pop(0), device)
    yield from (_arrived(*last, device) for last in waiting)


def _sent(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)


def _arrived(batch: Nested, copied: torch.cuda.Event, device: torch.device) -> Nested:
    using = torch.cuda.current_stream(device)
    using.wait_event(copied)

    def held(tensor: torch.Tensor) -> torch.Tensor:
        tensor.record_stream(using)  # Or its memory could go to a later copy while the model still reads it.
        return tensor

    return mapped(batch, held)
