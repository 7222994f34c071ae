"""Holding a plan against its collator: whether they agree, and the line that says what they save."""

import logging
import sys
from collections.abc import Mapping

import numpy as np
from tqdm.auto import tqdm

from fastbatch._core.arguments import Int64s
from fastbatch._core.cells import Cells
from fastbatch._core.lists import read_sequences
from fastbatch.collators.kinds import parts_of
from fastbatch.collators.labelling import real_tokens
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import Padded, padding_of
from fastbatch.planning.packs import PackSpec
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner
from fastbatch.planning.spec import Spec
from fastbatch.samplers.base import logger
from fastbatch.table.columns import blocks
from fastbatch.table.row_source import RowSource

# Rows that are read whole may each hold a decoded image.
_SAMPLED_ROWS = _BLOCK_ROWS = 64


def capacity_of(collator: object) -> int | None:
    return getattr(collator, "capacity", None) if parts_of(collator).packer else None


def check_agreement(spec: Spec, collator: object) -> None:
    if isinstance(spec, PackSpec):
        if not parts_of(collator).packer or capacity_of(collator) not in (None, spec.capacity):
            raise ValueError(
                f"The sampler fills packs of capacity {spec.capacity:,}, and the collator does not. "
                f"Pass data_collator=fb.PackingCollator(tokenizer, model=model, capacity={spec.capacity})."
            )
        return
    planned, padded = getattr(spec, "pad_to_multiple_of", None) or 1, padding_of(collator).multiple or 1
    budget = getattr(spec, "max_tokens", None)
    if planned != padded and (planned > 1 or budget):
        raise ValueError(
            f"pad_to_multiple_of is {planned} in the sampler and {padded} in the collator. Give both the same."
        )
    refuse_fixed_widths(collator, budget)


def refuse_fixed_widths(collator: object, max_tokens: int | None) -> None:
    """For batches that are not planned as packs."""
    if capacity := capacity_of(collator):
        raise ValueError(
            f"The collator pads lines to capacity={capacity:,}, which only PackingSampler fills. For a "
            "stream, a strategy or max_tokens, leave capacity out: each batch is then one line without padding."
        )
    if max_tokens and padding_of(collator).fixed:
        raise ValueError('The collator has padding="max_length", so batches would exceed max_tokens. Remove that.')


def tell(line: str) -> None:
    """Logs at INFO, and is still seen by a user who has not set up logging."""
    if not logger.hasHandlers():
        print(line, file=sys.stderr)
        return
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.info(line)


def counted(plan: Plan) -> str:
    line = f"fastbatch: {len(plan.indices):,} rows in {len(plan):,} batches"
    return f"{line}, {len(plan.dropped):,} dropped" if len(plan.dropped) else line


def describe(planner: Planner, plan: Plan, collator: object) -> str:
    """One line: the padding of random batches of the same mean size, and of ours."""
    line = counted(plan)
    if padding_of(collator).fixed:
        return f'{line}; the collator has padding="max_length", so no padding is saved'
    if planner.sizes.ndim == 1 and len(planner.sizes) > 1 and planner.sizes.min() == planner.sizes.max():
        return f"{line}; all rows are equally long. If the tokenizer padded them, turn that off to save padding"
    spec, sizes = planner.spec, planner.sizes[np.sort(plan.indices)]
    splits = isinstance(spec, BatchSpec) and spec.strategy == "split" and spec.batch_size
    size = splits or max(round(len(plan.indices) / max(len(plan), 1)), 1)
    random = BatchSpec(size, strategy="random", seed=spec.seed).planner(np.zeros(len(sizes), np.int32)).plan(0)
    cost = spec.cost if isinstance(spec.cost, Padded) else Padded()
    real, before = type(cost)().of_rows(sizes).sum(), cost.of_batches(sizes[random.indices], random.offsets).sum()
    computed = real if parts_of(collator).packer and not capacity_of(collator) else planner.computed(plan)
    waste = [1 - real / total if total else 0 for total in (before, computed)]
    return f"{line}; padding {waste[0]:.1%} with random batches, {waste[1]:.1%} now"


def real_lengths(source: RowSource, column: str, lengths: Int64s) -> Int64s:
    """Rows that were padded beforehand are as long as their masks say."""
    name = column.removesuffix("input_ids") + "attention_mask"
    sample = source.rows(np.arange(0, len(lengths), len(lengths) // _SAMPLED_ROWS + 1))
    masks = (row[name] for row in sample if isinstance(row, Mapping) and name in row)
    if not any(len(mask) and np.ndim(mask[0]) == 0 and not np.all(np.asarray(mask)) for mask in masks):
        return lengths
    source, counts = source.select([name]), []
    for rows in tqdm(list(blocks(len(source), _BLOCK_ROWS)), desc="Reading masks", delay=1, leave=False):
        values = source.cells(rows, rows)[name]
        counts.append(real_tokens(values if isinstance(values, Cells) else read_sequences(values, name, rows)))
    return np.concatenate(counts)
