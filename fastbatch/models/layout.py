"""Where a batch's real tokens are, and moving tensors between the padded batch, the line and the groups."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastbatch._core.layout import KEEP_NONE, lay_out

HostMask = NDArray[np.bool_]


class Costs(NamedTuple):
    """A group costs `group`, and each of its slots `slot` + `pair` x the group's width."""

    group: float
    slot: float
    pair: float


class Margin(NamedTuple):
    """What is kept of a row's padding: on the left by one of the core's KEEP constants, and the pad after the row."""

    lead: int
    keeps_next: bool = False


class Indices(NamedTuple):
    """See `fb_indices` in csrc/fastbatch.h."""

    order: torch.Tensor
    bounds: torch.Tensor
    places: torch.Tensor
    scatter: torch.Tensor
    slots: torch.Tensor
    tokens: torch.Tensor
    sources: torch.Tensor


class Group(NamedTuple):
    rows: int
    width: int
    of_rows: slice
    of_slots: slice
    # Whether the mask has every slot, and whether it has all that are not past a row's end.
    full: bool
    solid: bool


def on_host(*masks: torch.Tensor) -> list[HostMask]:
    """Where each tensor is not zero. This is a batch's one wait for the device."""
    flags = torch.cat([mask.ne(0).flatten().to(masks[0].device) for mask in masks]).cpu()
    parts = flags.split([mask.numel() for mask in masks])
    return [part.view(mask.shape).numpy() for part, mask in zip(parts, masks, strict=True)]


class Layout:
    """The *line* has each row from its first real token to its last, longest row first. The *slots* are the
    same rows in groups, each padded on the right to its own longest."""

    def __init__(self, mask: HostMask, margin: Margin, costs: Costs, device: torch.device) -> None:
        self.mask, self.device, self._margin = mask, device, margin
        self.rows, self.width = mask.shape
        # A row without a token has no outputs of its own, so that such a batch has no groups.
        self._groups_found, block, self._sizes = lay_out(mask, *margin, costs) or ([], np.zeros(0), [0] * 7)
        self._shapes, self._block = [group[:2] for group in self._groups_found], torch.from_numpy(block)
        _, _, self.tokens, _, _, _, self.slots = self._sizes
        self.solid = all(real == tokens for _, _, tokens, real in self._groups_found)

    def __len__(self) -> int:
        return len(self._shapes)

    @cached_property
    def host(self) -> Indices:
        return Indices(*self._block.split(self._sizes))

    @cached_property
    def indices(self) -> Indices:
        return Indices(*self._block.to(self.device, non_blocking=True).split(self._sizes))

    @cached_property
    def groups(self) -> list[Group]:
        return list(self._groups())

    def _groups(self) -> Iterator[Group]:
        row = slot = 0
        for rows, width, tokens, real in self._groups_found:
            of_rows, of_slots = slice(row, row + rows), slice(slot, slot + rows * width)
            yield Group(rows, width, of_rows, of_slots, real == rows * width, real == tokens)
            row, slot = of_rows.stop, of_slots.stop

    @cached_property
    def left_out(self) -> torch.Tensor:
        """The places whose outputs are not the stock model's."""
        left_out = ~self.mask
        left_out[:, 0] &= self._margin.lead == KEEP_NONE
        return torch.from_numpy(left_out).to(self.device)

    def line(self, padded: torch.Tensor) -> torch.Tensor:
        return chosen(padded.flatten(0, 1), self.indices.places)[None]

    def grouped(self, by_slot: torch.Tensor) -> list[torch.Tensor]:
        """A (rows, width, ...) tensor for each group."""
        parts = by_slot.split([rows * width for rows, width in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def ungrouped(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """The line's tokens, from a (slots, ...) tensor for each group."""
        by_slot = torch.cat(parts) if len(parts) > 1 else parts[0]
        return by_slot if self.slots == self.tokens else chosen(by_slot, self.indices.slots)

    def padded(self, by_token: torch.Tensor) -> torch.Tensor:
        return spread(by_token, self.indices.places, (self.rows, self.width))


def chosen(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    # A model may be spread over several devices.
    return values.index_select(0, index.to(values.device))


def spread(values: torch.Tensor, places: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The values at their places in a (rows, width, ...) tensor of zeros."""
    zeros = values.new_zeros(shape[0] * shape[1], *values.shape[1:])
    zeros.index_copy_(0, places.to(values.device), values)
    return zeros.view(*shape, *values.shape[1:])
