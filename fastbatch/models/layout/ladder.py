"""A line of one of a few sizes, so that torch.compile needs few graphs.

The filler is copies of the line's first token. No place maps to it, so it reaches no output and gets no gradient.
"""

import math

import numpy as np
import torch

from fastbatch.models.layout.line import Grouping, Layout, to_device
from fastbatch.models.layout.tree import Tree
from fastbatch.models.patching.compiling import let_vary

# With 5, filler is about 7% of a line, and an epoch of random batches meets 4 to 12 sizes.
_SIZES_A_DOUBLING, _MULTIPLE = 5, 16
# The bound on a row's length is at least this many times the mean, so that it seldom changes with the batch.
_BOUND_OVER_MEAN = 8


def line_size(tokens: int) -> int:
    """The least size of the ladder that holds so many."""
    step = math.ceil(_SIZES_A_DOUBLING * math.log2(tokens))
    sizes = (_MULTIPLE * math.ceil(2 ** (near / _SIZES_A_DOUBLING) / _MULTIPLE) for near in range(step - 1, step + 2))
    return next(size for size in sizes if size >= tokens)


def on_ladder(batch: Grouping | Tree, rows: int, device: torch.device) -> Layout:
    """The offsets have a fixed count too. A kernel leaves tokens outside all rows unwritten, so filler has rows."""
    if isinstance(batch, Tree):
        offsets, of_keys, gather, scatter, keys = batch.arrays
    else:
        _, offsets, gather, scatter, *_ = np.split(batch.block, np.cumsum(batch.sizes[:-1]))
        of_keys, keys = offsets, None
    tokens, most_rows = len(gather), _power_of_two(rows)
    filler_rows = most_rows - (len(offsets) - 1) + 1 + most_rows // (2 * _BOUND_OVER_MEAN)
    size = line_size(tokens + filler_rows)  # So none is empty.
    ends = (size - tokens) * np.arange(1, filler_rows + 1) // filler_rows
    offsets, of_keys = (np.concatenate([starts, starts[-1] + ends]) for starts in (offsets, of_keys))
    bound = min(size, _power_of_two(max(int(np.diff(of_keys).max()), _BOUND_OVER_MEAN * size // most_rows)))
    gather_index = to_device(np.pad(gather, (0, size - tokens), constant_values=gather[0]), device)
    cu_seqlens_q = to_device(offsets.astype(np.int32), device)
    scatter_index = to_device(scatter.reshape(rows, -1), device)
    let_vary(scatter_index)
    cu_seqlens_k, key_index = cu_seqlens_q, None
    if keys is not None:
        cu_seqlens_k = to_device(of_keys.astype(np.int32), device)
        key_index = to_device(np.append(keys, np.arange(tokens, size)), device)
        let_vary(key_index)
    line = gather_index, scatter_index, cu_seqlens_q, cu_seqlens_k, bound, bound
    return Layout(*line, key_index, groups=None, has_gaps=isinstance(batch, Grouping) and batch.has_gaps)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
