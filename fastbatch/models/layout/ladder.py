"""A line of one of a few sizes, so that torch.compile and replay need few graphs.

The filler is copies of the line's first token. No place maps to it, so it reaches no output and gets no gradient.
"""

import math

import numpy as np
import torch

from fastbatch.models.layout.line import Grouping, Layout, Tree, to_device
from fastbatch.models.patching.compiling import let_vary

# With 5, filler is about 7% of a line, and an epoch of random batches meets 4 to 12 sizes.
_SIZES_A_DOUBLING, _MULTIPLE = 5, 16
# A replayed line is short, so its filler is nearly free. Each doubling past 8 such steps has 4 sizes.
_REPLAYED_STEP, _REPLAYED_ROWS = 256, 8
# The bound on a row's length is at least this many times the mean, so that it seldom changes with the batch.
_BOUND_OVER_MEAN = 8


def line_size(tokens: int) -> int:
    """Gives the least size of the ladder that holds so many."""
    step = math.ceil(_SIZES_A_DOUBLING * math.log2(tokens))
    sizes = (_MULTIPLE * math.ceil(2 ** (near / _SIZES_A_DOUBLING) / _MULTIPLE) for near in range(step - 1, step + 2))
    return next(size for size in sizes if size >= tokens)


def replayed_size(tokens: int) -> int:
    step = max(_REPLAYED_STEP, _power_of_two(tokens) // 8)
    return -(-tokens // step) * step


def on_ladder(batch: Grouping | Tree, rows: int, device: torch.device, is_replayed: bool = False) -> Layout:
    """Lays out a line with a fixed count of offsets. Filler has rows, or a kernel would leave it unwritten."""
    if isinstance(batch, Tree):
        offsets, of_keys, gather, scatter, keys = batch.arrays
    else:
        _, offsets, gather, scatter, *_ = np.split(batch.block, np.cumsum(batch.sizes[:-1]))
        of_keys, keys = offsets, None
    tokens, most_rows = len(gather), _power_of_two(max(rows, _REPLAYED_ROWS) if is_replayed else rows)
    filler_rows = most_rows - (len(offsets) - 1) + 1 + most_rows // (2 * _BOUND_OVER_MEAN)
    size = (replayed_size if is_replayed else line_size)(tokens + filler_rows)  # So none is empty.
    ends = (size - tokens) * np.arange(1, filler_rows + 1) // filler_rows
    offsets, of_keys = (np.concatenate([starts, starts[-1] + ends]) for starts in (offsets, of_keys))
    least = max(_BOUND_OVER_MEAN * size // most_rows, _REPLAYED_STEP if is_replayed else 1)
    bound = key_bound = min(size, _power_of_two(max(int(np.diff(of_keys).max()), least)))
    gather_index = to_device(np.pad(gather, (0, size - tokens), constant_values=gather[0]), device)
    cu_seqlens_q = to_device(offsets.astype(np.int32), device)
    scatter_index = to_device(scatter.reshape(rows, -1), device)
    cu_seqlens_k, key_index = cu_seqlens_q, None
    if keys is not None:
        keys = np.append(keys, np.arange(tokens, size))
        if is_replayed:  # A graph needs a fixed count of keys too. The last row of filler gets the spare ones.
            bound, of_keys[-1] = size, size * _power_of_two(-(-len(keys) // size))
            keys, key_bound = np.append(keys, np.arange(of_keys[-1] - len(keys)) % size), int(of_keys[-1])
        cu_seqlens_k, key_index = to_device(of_keys.astype(np.int32), device), to_device(keys, device)
    for index in () if is_replayed else (scatter_index, key_index):
        if index is not None:
            let_vary(index)
    line = gather_index, scatter_index, cu_seqlens_q, cu_seqlens_k, bound, key_bound, key_index
    return Layout(*line, groups=None, has_gaps=isinstance(batch, Grouping) and batch.has_gaps, is_replayed=is_replayed)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
