"""What ranks tell each other through the store of their process group. No rank ever waits for it."""

import json
from collections import Counter
from functools import cached_property
from typing import Any

from torch import distributed

from fastbatch.common import upstream

_TURNS: Counter[str] = Counter()


def is_in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def next_turn(subject: str) -> str:
    """Makes a key that is the same on each rank that comes to this subject for the n-th time."""
    _TURNS[subject] += 1
    return f"fastbatch: {subject}, {_TURNS[subject]}"


def first_said(key: str, value: object) -> Any:
    """Returns the value of the first rank to give one for this key, through JSON."""
    return json.loads(upstream.group_store().compare_set(key, "", json.dumps(value)))


class EpochSync:
    """Ranks that share an epoch's rows must leave it together. One that has made a pass alone is an epoch ahead."""

    def __init__(self, kind: str, world_size: int) -> None:
        self._kind, self._world_size, self._choices = kind, world_size, 0

    @property
    def has_peers(self) -> bool:
        return self._world_size > 1 and is_in_group()

    @cached_property
    def name(self) -> str:
        """Pairs the n-th sampler or stream that asks for its name with the n-th of each other rank."""
        return next_turn(self._kind)

    def choose_epoch(self) -> None:
        """The program has said where to go on, so what was left before no longer counts."""
        self._choices += 1

    def leave(self, epoch: int, batches: int) -> None:
        """Tells the others that this rank begins another epoch by itself, after so many batches of that one."""
        if self.has_peers:
            first_said(self._key(epoch), [batches, upstream.collectives_so_far()])

    def require(self, epoch: int, batches: int) -> None:
        """Refuses to take more batches of that epoch than a rank that has left it."""
        if not self.has_peers or not upstream.group_store().check([self._key(epoch)]):
            return
        their_batches, their_collectives = json.loads(upstream.group_store().get(self._key(epoch)))
        if batches > their_batches or upstream.collectives_so_far() > their_collectives:
            raise ValueError(
                f"Another rank left this epoch after {their_batches:,} batches and has begun the next, so rows would "
                "be lost and repeated. Call set_epoch before each pass, or let every rank make the same passes."
            )

    def _key(self, epoch: int) -> str:
        return f"{self.name}, choice {self._choices}, epoch {epoch}"
