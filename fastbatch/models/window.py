"""Which tokens of its own row a query sees."""

from typing import NamedTuple

import torch

from fastbatch.models.upstream import Forward

UNLIMITED = -1
_FAR = 2**31 - 1


class Window(NamedTuple):
    """How many tokens a query sees on each side."""

    left: int
    right: int

    @property
    def causal(self) -> bool:
        return self.right == 0

    def limits(self, width: int) -> bool:
        """Whether it hides a token of a row this wide, apart from what a causal mask hides."""
        return 0 <= self.left < width - 1 or 0 < self.right < width - 1

    def allows(self, distance: torch.Tensor) -> torch.Tensor:
        """By the key's column less the query's."""
        left, right = (_FAR if side == UNLIMITED else side for side in self)
        return (distance >= -left) & (distance <= right)


FULL = Window(UNLIMITED, UNLIMITED)


def window_of(mask_function: Forward, local_size: int | None) -> Window | None:
    """From the rule by which transformers would make the stock mask. None if it is no sliding window, nor full."""
    size = local_size or 2
    # Past any line, where a rule that looks tokens up raises; and at a chunk's start, where chunks differ from windows.
    far = (_FAR // size + 2) * size
    zero, query = torch.tensor(0), torch.tensor(2 * far)

    def sees(distance: int) -> bool:
        return bool(mask_function(zero, zero, query, torch.tensor(2 * far + distance)))

    def reach(side: int) -> int | None:
        if sees(side * far):
            return UNLIMITED
        if side > 0 and not sees(1):
            return 0
        if local_size and sees(side * (size - 1)) and not sees(side * (size + 1)):
            return size if sees(side * size) else size - 1
        return None

    left, right = reach(-1), reach(1)
    return None if left is None or right is None else Window(left, right)
