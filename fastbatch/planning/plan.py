"""An epoch's batches."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from fastbatch._core.arguments import Int32s, Int64s
from fastbatch._core.buffers import check_offsets

# Saved sampler state names this. Raise it if the batches for a seed ever change.
PLAN_VERSION = 1


class Plan(Sequence[Int64s]):
    """Batches of row numbers for all ranks: rank r of w takes batches r, r + w, r + 2w, ...

    Batch i is `indices[offsets[i]:offsets[i + 1]]`. `dropped` has the rows that are in no batch.
    """

    def __init__(self, indices: Any, offsets: Any, dropped: Any = ()) -> None:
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


def _frozen(values: Any) -> Int64s:
    array = np.asarray(values, np.int64).view()
    array.flags.writeable = False
    return array


def padded_tokens(plan: Plan, widths: Int32s | Int64s) -> Int64s:
    """What each batch costs when it is padded to its widest row."""
    if not len(plan):
        return np.zeros(0, np.int64)
    costs: Int64s = np.maximum.reduceat(widths[plan.indices], plan.offsets[:-1]) * np.diff(plan.offsets)
    return costs
