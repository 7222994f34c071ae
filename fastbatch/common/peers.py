"""What ranks tell each other through the store of their process group. No rank ever waits for it."""

import json
import traceback
import zlib
from collections import Counter
from typing import Any

from torch import distributed

from fastbatch.common import upstream

_TIMES_SPOKEN: Counter[str] = Counter()


def is_in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def next_turn(subject: str) -> str:
    """A key that is the same on each rank that comes to this subject for the same time."""
    _TIMES_SPOKEN[subject] += 1
    return f"fastbatch: {subject}, {_TIMES_SPOKEN[subject]}"


def place_in_program() -> str:
    """A key that is the same on each rank that comes to this call, by the same lines, for the same time."""
    lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    return next_turn(f"place {zlib.crc32(repr(lines).encode())}")


def first_said(key: str, value: object) -> Any:
    """The value of the first rank to give one for this key, through JSON."""
    return json.loads(upstream.group_store().compare_set(key, "", json.dumps(value)))


def said(key: str) -> Any:
    """None if no rank has given a value yet."""
    store = upstream.group_store()
    return json.loads(store.get(key)) if store.check([key]) else None


class Company:
    """Ranks that share an epoch's rows must leave it together. One that has made a pass alone is an epoch ahead."""

    def __init__(self, place: str) -> None:
        self._place, self._choices = place, 0

    def choose_epoch(self) -> None:
        """The program has said where to go on, so what was left before no longer counts."""
        self._choices += 1

    def leave(self, epoch: int, batches: int) -> None:
        """This rank begins another epoch by itself, after so many batches of that one."""
        if self._place and is_in_group():
            first_said(self._key(epoch), [batches, upstream.collectives_so_far()])

    def require(self, epoch: int, batches: int) -> None:
        """This rank is taking so many batches of that epoch. It must not be further than one that has left."""
        theirs = said(self._key(epoch)) if self._place and is_in_group() else None
        if theirs is not None and (batches > theirs[0] or upstream.collectives_so_far() > theirs[1]):
            raise ValueError(
                f"Another rank left this epoch after {theirs[0]:,} batches and has begun the next, so rows would be "
                "lost and repeated. Call set_epoch before each pass, or let every rank make the same passes."
            )

    def _key(self, epoch: int) -> str:
        return f"{self._place}, choice {self._choices}, epoch {epoch}"
