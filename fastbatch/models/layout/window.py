"""Which tokens of its own row a query sees."""

from types import FunctionType
from typing import NamedTuple

import torch

from fastbatch.models.known.call import Forward
from fastbatch.models.patching.compiling import constant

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
_KNOWN: dict[object, Window | None] = {}


@constant
def window_of(mask_function: Forward, local_size: int | None) -> Window | None:
    """From the rule by which transformers would make the stock mask. None if it is no sliding window, nor full."""
    if (recipe := _recipe_of((mask_function, local_size))) is None:
        return _tried(mask_function, local_size)
    if recipe not in _KNOWN:
        _KNOWN[recipe] = _tried(mask_function, local_size)
    return _KNOWN[recipe]


def _recipe_of(value: object) -> tuple[object, ...] | None:
    """transformers makes its rules anew in each pass, of functions and numbers. None for one that holds more."""
    if value is None or isinstance(value, int):
        return (value,)
    if isinstance(value, FunctionType):
        held = _recipe_of((value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())))
        return None if held is None else (value.__code__, held)
    parts = tuple(_recipe_of(part) for part in value) if isinstance(value, tuple) else (None,)
    return None if any(part is None for part in parts) else parts


def _tried(mask_function: Forward, local_size: int | None) -> Window | None:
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
