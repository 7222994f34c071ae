"""Counting the tokens that unpadding saves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from fastbatch._core.arguments import Int32s, Int64s, round_up
from fastbatch._core.lists import read_tokens
from fastbatch.collators.reading import real_tokens
from fastbatch.models.backbone import BackbonePatch
from fastbatch.table.columns import blocks
from fastbatch.table.sources import source_of

_SAMPLED_ROWS = 64


def real_lengths(data: Any, column: str, lengths: Int64s) -> Int64s:
    """Rows that were padded beforehand are as long as their masks say."""
    name = column.removesuffix("input_ids") + "attention_mask"
    source = source_of(data)
    sample = source.rows(np.arange(0, len(lengths), len(lengths) // _SAMPLED_ROWS + 1))
    masks = (row[name] for row in sample if isinstance(row, Mapping) and name in row)
    if not any(len(mask) and np.ndim(mask[0]) == 0 and not np.all(np.asarray(mask)) for mask in masks):
        return lengths
    source = source.select([name])
    progress = tqdm(list(blocks(len(source))), desc="Reading masks", delay=1, leave=False)
    return np.concatenate([real_tokens(read_tokens(source.cells(rows, rows)[name], name, rows)) for rows in progress])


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
