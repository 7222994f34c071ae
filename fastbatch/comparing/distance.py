"""How far one step's gradient is from another's."""

import math
from collections.abc import Sequence

import torch

# One tensor for each trainable weight, on the host, or None for a weight that got no gradient.
Gradient = Sequence[torch.Tensor | None]
# In full precision a gradient within this distance counts as the stock one. TF32 alone gives about half as much.
_SAME = 2e-3
# Two roundings of one gradient in half precision are at most this many times as far apart as one is from the true one.
_ROUNDINGS, _SAME_IN_HALF = 3, 0.05


def distance(gradient: Gradient, stock: Gradient) -> float | None:
    """The norm of their difference, as a share of the stock gradient's. None if that is zero, or one has overflowed."""
    difference = norm = 0.0
    for ours, theirs in zip(gradient, stock, strict=True):
        ours, theirs = (torch.zeros(()) if part is None else part.float() for part in (ours, theirs))
        difference += float((ours - theirs).norm()) ** 2
        norm += float(theirs.norm()) ** 2
    return math.sqrt(difference / norm) if norm and math.isfinite(difference + norm) else None


def rounding_limit(is_half: bool, of_half_precision: float | None) -> float:
    """The largest distance that rounding explains."""
    if not is_half:
        return _SAME
    return max(_ROUNDINGS * of_half_precision, _SAME) if of_half_precision else _SAME_IN_HALF
