"""An epoch's batches."""

from collections.abc import Sequence
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from fastbatch._core.arguments import Int64s
from fastbatch._core.buffers import check_offsets


class Plan(Sequence[Int64s]):
    """Batches of row numbers for all ranks: rank r of w takes batches r, r + w, r + 2w, ...

    Batch i is `indices[offsets[i]:offsets[i + 1]]`. `dropped` has the rows that are in no batch.
    """

    def __init__(self, indices: ArrayLike, offsets: ArrayLike, dropped: ArrayLike = ()) -> None:
        self.indices, self.offsets, self.dropped = _frozen(indices), _frozen(offsets), _frozen(np.sort(dropped))
        check_offsets(self.offsets, len(self.indices), "Plan")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, batch: int) -> Int64s: ...
    @overload
    def __getitem__(self, batch: slice) -> list[Int64s]: ...
    def __getitem__(self, batch: int | slice) -> Int64s | list[Int64s]:
        if isinstance(batch, slice):
            return [self[i] for i in range(len(self))[batch]]
        batch = range(len(self))[batch]
        return self.indices[self.offsets[batch] : self.offsets[batch + 1]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and all(map(np.array_equal, vars(self).values(), vars(other).values()))

    def __repr__(self) -> str:
        return f"Plan({len(self):,} batches, {len(self.indices):,} rows, {len(self.dropped):,} dropped)"


def _frozen(values: ArrayLike) -> Int64s:
    array = np.asarray(values, np.int64).view()
    array.flags.writeable = False
    return array
