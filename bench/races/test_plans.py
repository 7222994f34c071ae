"""How good the plans are. Nothing here is timed."""

from functools import partial

import numpy as np
import pytest
import torch
from lengths import lengths_like
from mates import met_again, padding_in
from transformers.trainer_pt_utils import LengthGroupedSampler

import fastbatch as fb

BATCH_SIZE, ROWS = 32, 10_240


def grouped(lengths, epoch=0):
    generator = torch.Generator().manual_seed(epoch)
    order = list(LengthGroupedSampler(BATCH_SIZE, lengths=lengths.tolist(), generator=generator))
    return fb.Plan(order, range(0, ROWS + 1, BATCH_SIZE))


@pytest.mark.parametrize("name", ["Banking77", "QNLI", "IMDb", "Dolly"])
def test_padding(note, name):
    lengths = lengths_like(name, ROWS)
    for method, plan in {
        '`"random"`': fb.BatchSampler(lengths, BATCH_SIZE, strategy="random").plan(),
        '`"split"` in four': fb.BatchSampler(lengths, BATCH_SIZE // 4, strategy="split", micro_batches=4).plan(),
        "`group_by_length`": grouped(lengths),
        '`"uniform"`': fb.BatchSampler(lengths, BATCH_SIZE).plan(),
    }.items():
        assert sorted(plan.indices) == list(range(ROWS))
        note(f"% padding: {name}", method, 100 * padding_in(plan, lengths))


@pytest.mark.parametrize("name", ["QNLI", "Dolly"])
def test_batch_mates(note, name):
    lengths, work = lengths_like(name, ROWS), f"% of batch-mates that meet in the next epoch too: {name}"
    plans = {"`group_by_length`": partial(grouped, lengths), '`"uniform"`': fb.BatchSampler(lengths, BATCH_SIZE).plan}
    for method, plan in plans.items():
        assert sorted(plan(1).indices) == list(range(ROWS))
        note(work, method, 100 * met_again(plan(0), plan(1)))


@pytest.mark.parametrize("name", ["QNLI", "Dolly"])
def test_idle_ranks(note, name):
    """1 - mean / max of the ranks' real tokens, averaged over steps."""
    lengths = lengths_like(name, ROWS)
    for method, strategy in ("random batches", "random"), ("`balance_ranks=True`", "unpadded"):
        plan = fb.BatchSampler(lengths, 16, strategy=strategy, world_size=8).plan()
        assert sorted(plan.indices) == list(range(ROWS))
        loads = np.reshape([lengths[batch].sum() for batch in plan], (-1, 8))
        idle = 100 * np.mean(1 - loads.mean(axis=1) / loads.max(axis=1))
        note(f"% of the time that 8 ranks wait, at batch 16: {name}", method, idle)


@pytest.mark.parametrize("name", ["Wikipedia", "GSM8K"])
def test_packs(note, name):
    lengths = lengths_like(name, 1_000_000)
    packs = fb.pack(lengths, 512)
    assert (
        len(packs.indices) == len(lengths) and np.add.reduceat(lengths[packs.indices], packs.offsets[:-1]).max() <= 512
    )
    note(f"packs of 512 for 1M rows: {name}", "`fb.pack`", len(packs))
    note(f"packs of 512 for 1M rows: {name}", "the tokens alone would fill", -(-int(lengths.sum()) // 512))
