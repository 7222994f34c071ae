"""Which of a buffer's rows make batches now, and which wait for more."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from fastbatch._core.arguments import Array
from fastbatch._core.plans import stream_key
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import across
from fastbatch.planning.packs import quick_packs
from fastbatch.planning.planner import permutation

# A pack with more room than this waits for the next rows, once.
_ROOM_WORTH_WAITING = 0.02


@dataclass(frozen=True)
class Batching:
    """With a `capacity`, the spec's batch size counts packs. The `ranks` have the same buffers, and plan together."""

    spec: BatchSpec
    capacity: int | None = None
    ranks: int = 1

    @property
    def keeps_order(self) -> bool:
        return self.spec.strategy != "uniform" and self.capacity is None and self.spec.max_tokens is None

    def batches(self, sizes: Array, waited: int, turn: int, more: bool) -> list[list[int]]:
        """For all ranks. The first `waited` rows were left over from the turn before."""
        key = stream_key(self.spec.seed, turn)
        if self.capacity is not None:
            packs = self._packed(sizes, self.capacity, waited, key, more)
        elif self.keeps_order:
            size = self.spec.batch_size or 1
            end = len(sizes) - len(sizes) % size * more
            packs = [[*range(start, min(start + size, end))] for start in range(0, end, size)]
        else:  # While more rows come, a random remainder waits for them instead of making a short batch.
            packs = [batch.tolist() for batch in replace(self.spec, drop_last=more).planner(sizes).plan(turn)]
        return packs if self.ranks == 1 else self._in_steps(packs, sizes, key, more)

    def _packed(self, sizes: Array, capacity: int, waited: int, key: int, more: bool) -> list[list[int]]:
        packs, size = quick_packs(sizes, capacity, key) if len(sizes) else [], self.spec.batch_size or 1
        if more and len(packs) > size:
            lengths = across(sizes).tolist()
            room = [0 if min(pack) < waited else capacity - sum(map(lengths.__getitem__, pack)) for pack in packs]
            poor = min(sum(left > _ROOM_WORTH_WAITING * capacity for left in room), len(packs) // 2)
            kept = max((len(packs) - poor) // size, 1) * size
            packs = [packs[i] for i in sorted(sorted(range(len(packs)), key=room.__getitem__)[:kept])]
        return [[*chain(*packs[start : start + size])] for start in range(0, len(packs), size)]

    def _in_steps(self, batches: list[list[int]], sizes: Array, key: int, more: bool) -> list[list[int]]:
        """Equally many for each rank. A step's worth waits, so that the last turn has rows enough to share out."""
        if more and len(batches) >= self.ranks:
            oldest_first = sorted(batches, key=min)
            batches = oldest_first[: max(len(batches) // self.ranks - 1, 1) * self.ranks]
        while len(batches) % self.ranks and len(largest := max(batches, key=len)) > 1:
            at = batches.index(largest)
            batches[at : at + 1] = largest[: len(largest) // 2], largest[len(largest) // 2 :]
        whole = len(batches) - len(batches) % self.ranks
        if self.keeps_order or self.capacity is not None:
            return batches[:whole] if more and whole else batches
        widths = self.spec.cost.of_rows(sizes)
        alike = sorted(batches[:whole], key=lambda rows: len(rows) * np.max(widths[rows]))
        steps = permutation(whole // self.ranks, key).tolist()
        mixed = [batch for step in steps for batch in alike[step * self.ranks : (step + 1) * self.ranks]]
        return mixed if more and whole else mixed + batches[whole:]
