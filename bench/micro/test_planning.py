"""Sorting, grouping and packing. Each contender is given the lengths as it takes them: an array, or a list."""

from collections import deque

import datasets
import numpy as np
import pytest
import torch
from lengths import lengths_like
from micro.rows import dataset_like
from results import OURS
from torch.utils.data import BatchSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from trl import pack_dataset

import fastbatch as fb

LENGTHS = lengths_like("Wikipedia", 1_000_000)
LISTED = LENGTHS.tolist()
BATCH_SIZE, CAPACITY = 64, 512


def longest_first(lengths):
    """On 16 bits, NumPy's stable sort is a radix sort."""
    return np.argsort(~lengths.astype(np.uint16), kind="stable")


SORTERS = {
    OURS: lambda lengths: fb.BatchSampler(lengths, BATCH_SIZE, strategy="sorted").plan().indices,
    "NumPy's radix sort": longest_first,
}


@pytest.mark.parametrize("contender", SORTERS)
def test_sort(timed, contender):
    assert np.array_equal(SORTERS[contender](LENGTHS), np.argsort(-LENGTHS, kind="stable"))
    timed("sort 1M rows by length", contender, SORTERS[contender], [LENGTHS], rounds=21)


def shuffled_and_sorted(lengths):
    generator = np.random.default_rng(0)
    rows = generator.permutation(len(lengths))
    return generator.permutation(rows[longest_first(lengths[rows])].reshape(-1, BATCH_SIZE)).ravel()


PLANNERS = {
    OURS: lambda lengths: fb.BatchSampler(lengths, BATCH_SIZE).plan().indices,
    "NumPy's shuffle and sort": shuffled_and_sorted,
}


def assert_grouped(rows):
    """The batches are random, so they must agree in having each row once, with little padding."""
    batches = np.reshape(rows, (-1, BATCH_SIZE))
    assert np.array_equal(np.sort(batches, axis=None), np.arange(len(LENGTHS)))
    assert LENGTHS[batches].max(axis=1).sum() * BATCH_SIZE < 1.03 * LENGTHS.sum()


@pytest.mark.parametrize("contender", PLANNERS)
def test_plan(timed, contender):
    assert_grouped(PLANNERS[contender](LENGTHS))
    timed("plan an epoch of 1M rows", contender, PLANNERS[contender], [LENGTHS], rounds=21)


SAMPLERS = {
    OURS: lambda: fb.BatchSampler(LENGTHS, BATCH_SIZE),
    "LengthGroupedSampler": lambda: BatchSampler(LengthGroupedSampler(BATCH_SIZE, lengths=LISTED), BATCH_SIZE, False),
}


@pytest.mark.parametrize("contender", SAMPLERS)
def test_sample(timed, contender):
    """As a DataLoader does, it takes each batch as a list."""
    assert_grouped(list(SAMPLERS[contender]()))
    timed("sample an epoch of 1M rows", contender, lambda make: deque(make(), 0), [SAMPLERS[contender]], rounds=11)


def our_packs(dataset):
    table, collator = fb.Table(dataset), fb.PackingCollator()
    batches = (collator(table.__getitems__(rows)) for rows in fb.PackingSampler(fb.lengths_of(table), CAPACITY, 256))
    return [(batch["input_ids"][0], batch["cu_seq_lens_q"].diff()) for batch in batches]


def packed_by_trl(dataset):
    return pack_dataset(dataset, CAPACITY, "bfd", {"keep_in_memory": True, "new_fingerprint": "packed"})


def trls_packs(dataset):
    packed = packed_by_trl(dataset).data
    columns = (packed[name].combine_chunks().flatten().to_numpy() for name in ("input_ids", "seq_lengths"))
    return [tuple(map(torch.tensor, columns))]


PACKERS = {OURS: our_packs, "TRL's pack_dataset": trls_packs}


@pytest.mark.parametrize("contender", PACKERS)
def test_pack(timed, contender):
    """From a dataset to its tokens in packs. The packs differ, so they must agree in their rows, and be no more."""
    datasets.disable_progress_bars()
    dataset = dataset_like("GSM8K", 20_000).select_columns("input_ids")
    rows = [row.tolist() for ids, lengths in PACKERS[contender](dataset) for row in ids.split(lengths.tolist())]
    assert sorted(rows) == sorted(dataset["input_ids"])
    lengths = fb.lengths_of(dataset)
    packs = fb.pack(lengths, CAPACITY)
    assert max(lengths[rows].sum() for rows in packs) <= CAPACITY
    assert len(packs) <= len(packed_by_trl(dataset))
    timed("pack 20,000 rows: GSM8K", contender, PACKERS[contender], [dataset], rounds=11)
