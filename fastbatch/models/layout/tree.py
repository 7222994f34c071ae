"""A batch's prefix tree: a line that has each token once for all the rows that are equal up to it.

A row that has tokens of its own is a *branch*. Those are its queries, and the whole row is its keys.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from fastbatch._core import layout as kernel
from fastbatch._core.arguments import Array, Int64s
from fastbatch.models.layout.line import HostMask, Layout, to_device


class Tree(NamedTuple):
    """The arrays of `fb_tree` in csrc/fastbatch.h, end to end."""

    block: Int64s
    sizes: list[int]

    @property
    def tokens(self) -> int:
        return self.sizes[2]

    @property
    def arrays(self) -> list[Int64s]:
        return np.split(self.block, list(accumulate(self.sizes[:-1])))

    @property
    def branches(self) -> tuple[tuple[int, int], ...]:
        """How many queries and keys each has."""
        queries, keys = np.diff(self.block[: 2 * self.sizes[0]].reshape(2, -1)).tolist()
        return tuple(zip(queries, keys, strict=True))

    def lay_out(self, rows: int, device: torch.device, by_branch: bool) -> Layout:
        of_queries, of_keys, gather, scatter, keys = to_device(self.block, device).split_with_sizes(self.sizes)
        branches = self.branches
        most_queries, most_keys = map(max, zip(*branches, strict=True))
        line = gather, scatter.view(rows, -1), of_queries.int(), of_keys.int(), most_queries, most_keys
        return Layout(*line, key_index=keys, groups=None, branches=branches if by_branch else ())


def tree_of(mask: HostMask, *inputs: Array) -> Tree | None:
    """Tokens are equal if all their (rows, width, ...) inputs are. None if a row is empty or has a gap."""
    values = np.concatenate([x.reshape(*mask.shape, -1) for x in inputs], 2, dtype=np.int64)
    tree = kernel.prefix_tree(mask, values)
    return tree and Tree(*tree)
