"""What a head, or a trial, tells the backbones that it calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from fastbatch.models.layout import HostMask, Layout
from fastbatch.models.state import State


@dataclass(frozen=True)
class Directions:
    # Masks that are on the host already, by their tensors' ids. The tensors are held, so that no id is used again.
    fetched: Mapping[int, tuple[torch.Tensor, HostMask]] = field(default_factory=dict)
    # A decoder that is given no mask, and the one that its labels imply.
    implied_mask: tuple[State, torch.Tensor] | None = None
    # Each may send a backbone's batch down the stock path.
    permits: tuple[Callable[[State, Layout], bool], ...] = ()
    # Each changes a backbone's output. The layout is None on the stock path.
    changes: tuple[Callable[[State, Any, Layout | None], Any], ...] = ()
    # For a trial of the loss, which needs no gradient inside the backbones.
    frozen: bool = False


_CURRENT: ContextVar[Directions | None] = ContextVar("fastbatch_directions", default=None)
_NONE = Directions()


def current() -> Directions:
    return _CURRENT.get() or _NONE


@contextmanager
def directed(added: Directions) -> Iterator[None]:
    """Adds to the directions of whoever called."""
    outer = current()
    masks = {**outer.fetched, **added.fetched}, added.implied_mask or outer.implied_mask
    permits, changes = added.permits + outer.permits, outer.changes + added.changes
    token = _CURRENT.set(Directions(*masks, permits, changes, outer.frozen or added.frozen))
    try:
        yield
    finally:
        _CURRENT.reset(token)
