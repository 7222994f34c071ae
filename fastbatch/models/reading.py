"""What a stock head tells its backbone of one call. It rides on the attention mask, which every head hands on.

Where a module in between makes a mask of its own, the backbone is told nothing, and watches its readers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastbatch._core.arguments import Array
from fastbatch.models.layout import HostMask
from fastbatch.models.restore import Format1Record as ReadingTrial  # noqa: F401
from fastbatch.models.watch import Look

# The keyword by which a trainer tells a stock head that it takes nothing but the loss.
LOSS_ONLY = "fastbatch_loss_only"
_ATTRIBUTE = "fastbatch_reading"


@dataclass
class Reading:
    # The mask, if the head has fetched it, and the places whose outputs the head's loss or pooling reads,
    # with what to do if one of those is padding.
    mask: HostMask | None = None
    places: HostMask | None = None
    remedy: str = ""
    # The head's ids, on the device and if it has fetched them, and whether its backbone's inputs follow from those.
    ids: torch.Tensor | None = None
    host_ids: Array | None = None
    is_text_only: bool = False
    # The caller gave no mask, so a stock pass gets none.
    is_implied: bool = False
    needs_padding: bool = False
    # Whether the head is known to read no other places; whether it returns a value for each place, such as logits;
    # and whether its caller is known to read none of those.
    is_known: bool = False
    returns_places: bool = False
    loss_only: bool = False
    # Applied to the backbone's output, on any path.
    pick: Callable[[Any], Any] | None = None
    # The backbone's answer, if a known head is to have its own outputs watched.
    look: Look | None = None
    # And each place's token of the line, if rows have shared tokens.
    shared_tokens: Array | None = None

    def needs_watch(self, returns_layers: bool) -> bool:
        """Whether a value for each place, such as logits or a layer's outputs, reaches code that we do not know."""
        if not self.is_known:
            return True
        return not self.loss_only and (self.returns_places or returns_layers)

    def on(self, mask: torch.Tensor) -> torch.Tensor:
        """The same mask as a tensor of its own, so that the caller's is not changed."""
        carrier = mask.view_as(mask)
        setattr(carrier, _ATTRIBUTE, self)
        return carrier


def reading_on(mask: object) -> Reading:
    return getattr(mask, _ATTRIBUTE, None) or Reading()
