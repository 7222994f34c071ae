"""What stands in for an attention mask while a batch runs as one line."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fastbatch.models.call import Forward
from fastbatch.models.compiling import uncompiled
from fastbatch.models.layout import Group, Layout

UNLIMITED = -1
_FAR = 2**31 - 1


class Unsupported(RuntimeError):
    """The model does something that a method of unpadding cannot follow."""


class Reach(NamedTuple):
    """How many tokens a query sees on each side."""

    left: int
    right: int

    @property
    def causal(self) -> bool:
        return self.right == 0

    def limits(self, width: int) -> bool:
        """Whether a window hides any token of a row this wide."""
        return 0 <= self.left < width - 1 or 0 < self.right < width - 1

    def allows(self, distance: torch.Tensor) -> torch.Tensor:
        """By the key's column less the query's."""
        left, right = (_FAR if side == UNLIMITED else side for side in self)
        return (distance >= -left) & (distance <= right)


@dataclass(frozen=True)
class Line:
    """A flat pass: its layout and padded mask, the model's own attention, and the names that the caller passed."""

    layout: Layout
    mask: torch.Tensor
    stock_attention: str
    use_kernel: bool
    passed: frozenset[str]


LINE: ContextVar[Line] = ContextVar("fastbatch_line")


class RowMask:
    """Travels with a layer's arguments, so that gradient checkpointing gets the layout of its own pass.

    It is no tensor: attention other than ours fails on it, where it would otherwise mix the rows.
    """

    def __init__(self, line: Line, reach: Reach) -> None:
        self.line, self.reach = line, reach
        # Copies, or torch.compile would guard on where each lies in the layout's block.
        self.places, self.bounds = line.layout.indices.places.clone(), line.layout.indices.bounds.int()
        self._allowed: dict[int, torch.Tensor] = {}

    def is_plain(self, group: Group) -> bool:
        """Whether the group needs no mask. A causal query never reaches the padding on its right."""
        return not self.reach.limits(self._span(group)) and (group.solid if self.reach.causal else group.full)

    def _span(self, group: Group) -> int:
        return group.width if group.solid else self.line.layout.width

    def allowed(self, group: Group) -> torch.Tensor:
        """Which keys each query of the group sees. All layers share it."""
        if group.of_rows.start not in self._allowed:
            layout, shape = self.line.layout, (group.rows, 1, 1, group.width)
            allowed = self.line.mask.flatten()[layout.indices.sources[group.of_slots]].view(shape).bool()
            if self.reach.causal or self.reach.limits(self._span(group)):
                columns = torch.arange(group.width, device=layout.device)[None]
                if not group.solid:
                    columns = layout.indices.sources[group.of_slots].view(shape)
                allowed = allowed & self.reach.allows(columns - columns.mT)
            self._allowed[group.of_rows.start] = allowed
        return self._allowed[group.of_rows.start]


@uncompiled
def row_mask(mask_function: Forward, local_size: int | None = None, **_: object) -> RowMask | object:
    """transformers calls this to make each kind of mask. Its rule is what the stock attention would obey.

    A kind that is neither full nor a sliding window gives something that fails only if a layer uses it.
    """
    line = LINE.get()
    window = local_size or 2
    # Past the line, where a rule that looks tokens up raises; and at a chunk's start, where chunks differ from windows.
    far = (line.layout.tokens + line.layout.width) // window * window + 2 * window
    zero, query = torch.tensor(0), torch.tensor(2 * far)

    def sees(distance: int) -> bool:
        return bool(mask_function(zero, zero, query, torch.tensor(2 * far + distance)))

    def reach(side: int) -> int | None:
        if sees(side * far):
            return UNLIMITED
        if side > 0 and not sees(1):
            return 0
        if local_size and sees(side * (window - 1)) and not sees(side * (window + 1)):
            return window if sees(side * window) else window - 1
        return None

    left, right = reach(-1), reach(1)
    return object() if left is None or right is None else RowMask(line, Reach(left, right))
