"""Counting passes over a loader. Masks and streams both follow the count, and neither may import the other."""

from contextvars import ContextVar

import torch
from torch.utils.data import get_worker_info

from fastbatch._core.arguments import whole_number
from fastbatch._core.plans import stream_key

# So many passes in a row may peek, and leave the epoch where it is. Then they are taken for very short epochs.
FREE_PEEKS = 3
_EPOCH_BITS, _PASS_BITS, _TOKEN_BITS = 31, 3, 29
# While a stream reads its source: its epoch, and how many workers it hides.
OUTER_PASS: ContextVar[tuple[int, int] | None] = ContextVar("outer_pass", default=None)


class SharedEpoch:
    """Counts passes over a loader, in memory that its workers share, persistent or not.

    One word holds the latest pass: its token, how many in a row have had its epoch, and that epoch. All workers of a
    pass have the same token, so only the first begins it, and a tie writes the same word twice. Another word repeats
    the first once that pass has counted as an epoch.
    """

    def __init__(self) -> None:
        self._words = torch.tensor([-1, 0]).share_memory_()
        self._passes_here, self._begun = 0, -1

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._words.share_memory_()  # A plain pickle or copy has private memory.

    def set(self, epoch: int) -> None:
        self._words.copy_(torch.tensor([-1, whole_number("epoch", epoch, 0, 2**_EPOCH_BITS - 2)]))

    def coming(self) -> tuple[int, bool]:
        """The next pass's epoch, and whether workers made the one before."""
        counted, latest = self._words.tolist()
        token, passes, epoch = _fields(latest)
        return epoch + (counted == latest or passes > FREE_PEEKS), bool(token)

    def begin_pass(self) -> int:
        """This pass's epoch. Inside another stream it is that one's, on which all its readers agree."""
        if outer := OUTER_PASS.get():
            self._begun = -1
            return outer[0]
        info, token = get_worker_info(), 0
        if info is not None:
            self._passes_here += 1
            token = stream_key(info.seed - info.id, self._passes_here) % (2**_TOKEN_BITS - 1) + 1
        counted, self._begun = self._words.tolist()
        last_token, passes, epoch = _fields(self._begun)
        if not token or token != last_token:
            epoch += counted == self._begun or passes > FREE_PEEKS
            passes = 1 if counted == self._begun else min(passes, FREE_PEEKS) + 1
            self._words[1] = self._begun = (token << _PASS_BITS | passes) << _EPOCH_BITS | epoch
        return epoch

    def count_pass(self) -> None:
        """The pass that was begun last is an epoch, and no peek."""
        if self._begun == self._words[1]:
            self._words[0] = self._begun


def _fields(word: int) -> tuple[int, int, int]:
    rest, epoch = divmod(word, 1 << _EPOCH_BITS)
    return *divmod(rest, 1 << _PASS_BITS), epoch
