"""Counting the tokens that unpadding saves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from fastbatch._core.arguments import Int32s, Int64s, round_up
from fastbatch.collators.padding import Collator
from fastbatch.models.backbone import BackbonePatch
from fastbatch.table.table import Table, as_table

_SAMPLED_ROWS, _BLOCK_ROWS = 64, 256


def real_lengths(data: Any, column: str, lengths: Int64s) -> Int64s:
    """Rows that were padded beforehand are as long as their masks say."""
    name = column.removesuffix("input_ids") + "attention_mask"
    table = as_table(data)
    source = data if table is None else table
    sample = (source[row] for row in range(0, len(lengths), len(lengths) // _SAMPLED_ROWS + 1))
    masks = (row[name] for row in sample if isinstance(row, Mapping) and name in row)
    if not any(len(mask) and np.ndim(mask[0]) == 0 and not np.all(np.asarray(mask)) for mask in masks):
        return lengths
    if table is None:
        rows = tqdm(range(len(lengths)), desc="Reading masks", unit=" rows", delay=1, leave=False)
        return np.fromiter((np.count_nonzero(data[row][name]) for row in rows), np.int64)
    only_masks, collator = Table({"input_ids": table[name]}), Collator(pad_token_id=0, return_tensors="np")
    blocks = np.array_split(np.arange(len(lengths)), -(-len(lengths) // _BLOCK_ROWS))
    return np.concatenate([np.count_nonzero(collator(only_masks.__getitems__(b))["input_ids"], axis=1) for b in blocks])


def saved_share(
    backbone: BackbonePatch, device: torch.device, batches: list[tuple[Int32s, int]], multiple: int
) -> float:
    """Of the padded batches' tokens. Each batch is its rows' real lengths and its width before rounding."""
    padded = computed = 0
    for lengths, width in batches:
        mask = np.arange(round_up(width, multiple)) < lengths[:, None]
        padded += mask.size
        computed += backbone.tokens_computed(mask, device)
    return 1 - computed / padded if padded else 0.0
