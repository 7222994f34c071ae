"""Counting passes over a loader. Masks and streams both follow the count, and neither may import the other."""

from contextvars import ContextVar

import torch
from torch.utils.data import get_worker_info

from fastbatch._core.arguments import whole_number
from fastbatch._core.plans import stream_key

_EPOCH_BITS = 31
# While a stream reads its source: its epoch, and how many workers it hides.
OUTER_PASS: ContextVar[tuple[int, int] | None] = ContextVar("outer_pass", default=None)


class SharedEpoch:
    """Counts passes over a loader, in memory that its workers share, persistent or not.

    One word holds the next epoch and a token for the pass that raised it. All workers of a pass
    have the same token, so only the first moves the count, and a tie writes the same word twice.
    """

    def __init__(self) -> None:
        self._word = torch.zeros((), dtype=torch.int64).share_memory_()
        self._passes_here = 0

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._word.share_memory_()  # A plain pickle or copy has private memory.

    def set(self, epoch: int) -> None:
        self._word.fill_(whole_number("epoch", epoch, 0, 2**_EPOCH_BITS - 2))

    def coming(self) -> tuple[int, bool]:
        """The next pass's epoch, and whether workers made the one before."""
        token, epoch = divmod(int(self._word), 1 << _EPOCH_BITS)
        return epoch, bool(token)

    def begin_pass(self) -> int:
        """This pass's epoch. Inside another stream it is that one's, on which all its readers agree."""
        if outer := OUTER_PASS.get():
            return outer[0]
        info, token = get_worker_info(), 0
        if info is not None:
            self._passes_here += 1
            token = stream_key(info.seed - info.id, self._passes_here) % (2**32 - 1) + 1
        last_token, epoch = divmod(int(self._word), 1 << _EPOCH_BITS)
        if token and token == last_token:
            return epoch - 1
        self._word.fill_(token * 2**_EPOCH_BITS + epoch + 1)
        return epoch
