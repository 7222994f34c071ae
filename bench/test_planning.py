"""Plans: their speed, their padding and their batch-mates."""

import json
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pytest
import sets
import torch
import transformers
from mates import met_again, padding_in, spread_within
from memory import peak_bytes_added
from models import MINILM, tokenized_set
from transformers.trainer_pt_utils import BatchRebalanceSampler, DistributedLengthGroupedSampler, LengthGroupedSampler

import fastbatch as fb

MILLION = 1_000_000


@pytest.fixture(scope="module")
def wikipedia():
    return sets.histogram_lengths("wikipedia_bert_512")


def first_batch(lengths):
    return next(iter(fb.BatchSampler(lengths, 64)))


def test_first_batch(raced, wikipedia):
    """Each is given the lengths as it takes them: an array, or a list."""
    lengths, listed = wikipedia[:MILLION], wikipedia[:MILLION].tolist()
    works = {
        "fastbatch": lambda: first_batch(lengths),
        "LengthGroupedSampler": lambda: list(islice(LengthGroupedSampler(64, lengths=listed), 64)),
    }
    for batch in raced("first batch of 1M rows", works, 11).values():
        assert lengths[batch].tolist() == [512] * 64


def test_first_batch_from_a_dataset(raced):
    """As in Trainer, each measures the rows itself."""
    dataset = tokenized_set("QNLI", transformers.AutoTokenizer.from_pretrained(MINILM))
    works = {
        "fastbatch": lambda: first_batch(fb.lengths_of(dataset)),
        "LengthGroupedSampler": lambda: list(islice(LengthGroupedSampler(64, dataset), 64)),
    }
    for batch in raced("first batch from a dataset: QNLI", works, 5).values():
        assert fb.lengths_of(dataset)[batch].max() == fb.lengths_of(dataset).max()


def two_parts(rows):
    generator = np.random.default_rng(0)
    return np.column_stack([generator.choice(sets.token_lengths(name), rows) for name in ("Dolly", "IMDb")])


@pytest.mark.parametrize("limit", [{"batch_size": 64}, {"max_tokens": 8192}], ids=str)
def test_first_batch_of_two_parts(raced, limit):
    """The peer knows one length a row, and is given their sum."""
    sizes = two_parts(MILLION)
    listed = sizes.sum(axis=1).tolist()
    works = {
        "fastbatch": lambda: next(iter(fb.BatchSampler(sizes, **limit))),
        "LengthGroupedSampler": lambda: list(islice(LengthGroupedSampler(64, lengths=listed), 64)),
    }
    batches = raced(f"first batch of 1M rows in two parts: {next(iter(limit))}", works, 5)
    assert len(batches["LengthGroupedSampler"]) == 64
    ours = sizes[batches["fastbatch"]]
    assert len(ours) == 64 if "batch_size" in limit else 8000 < len(ours) * ours.max(axis=0).sum() <= 8192


def test_padding_of_two_parts(note):
    sizes = two_parts(20_000)
    plan = fb.BatchSampler(sizes, max_tokens=8192).plan()
    assert sorted(plan.indices) == list(range(len(sizes)))
    note("two parts", "% padding", 100 * padding_in(plan, sizes))
    note("two parts", "batches over those of the real tokens", len(plan) * 8192 / sizes.sum())


@pytest.mark.parametrize("name", ["train-clean-100", "dev-clean"])
def test_batch_mates(note, name):
    lengths = sets.speech_lengths(name)
    cuts = [*range(0, len(lengths), 32), len(lengths)]

    def grouped(epoch):
        generator = torch.Generator().manual_seed(epoch)
        return fb.Plan(list(LengthGroupedSampler(32, lengths=lengths.tolist(), generator=generator)), cuts)

    for method, plan in {
        "fastbatch": fb.BatchSampler(lengths, 32).plan,
        "fastbatch by a budget": fb.BatchSampler(lengths, max_tokens=int(32 * lengths.mean())).plan,
        "group_by_length": grouped,
    }.items():
        assert sorted(plan(1).indices) == list(range(len(lengths)))
        note(name, f"% of mates met again, {method}", 100 * met_again(plan(0), plan(1)))
        note(name, f"% padding, {method}", 100 * padding_in(plan(0), lengths))


def test_pack_mates(note):
    lengths = sets.token_lengths("GSM8K")
    first, second = map(fb.PackingSampler(lengths, 8192).plan, range(2))
    assert len(first) == len(second)
    note("GSM8K in packs of 8,192", "% of mates met again", 100 * met_again(first, second))
    note("GSM8K in packs of 8,192", "deviation over the data's", spread_within(first, lengths) / lengths.std())


def test_scaling(raced, note, wikipedia):
    works = {"fastbatch": lambda: first_batch(wikipedia), "1M rows": lambda: first_batch(wikipedia[:MILLION])}
    batches = raced("first batch of 16.3M rows, per row", works, 7, {"fastbatch": len(wikipedia), "1M rows": MILLION})
    assert {len(batch) for batch in batches.values()} == {64}
    note("plan 16.3M rows", "bytes a row at the peak", peak_bytes_added(works["fastbatch"]) / len(wikipedia))


@pytest.mark.parametrize("name", sets.TEXT_SETS)
def test_padding(note, name):
    lengths, size = sets.token_lengths(name), sets.TEXT_SETS[name][1]
    grouped = list(LengthGroupedSampler(size, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0)))
    for method, batches in {
        "random": fb.BatchSampler(lengths, size, strategy="random"),
        "group_by_length": np.split(grouped, range(size, len(grouped), size)),
        "uniform": fb.BatchSampler(lengths, size),
        "batch_rebalance": BatchRebalanceSampler(lengths.tolist(), size, 1, 4, drop_last=False),
        "split": fb.BatchSampler(lengths, size // 4, strategy="split", micro_batches=4),
    }.items():
        waste = 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches)
        assert 0 <= waste < 1
        note(f"padding: {name}", f"%, {method}", 100 * waste)


@pytest.mark.parametrize("name", ["Wikipedia", "OpenChat"])
def test_idle_time(note, wikipedia, name):
    """1 - mean / max of the ranks' padded tokens, averaged over steps."""
    chats = sets.DATA / "lengths" / "openchat_v1_lengths.json"
    lengths = wikipedia[:128_000] if name == "Wikipedia" else np.array(json.loads(chats.read_text()))
    listed = lengths.tolist()
    for method, batches_of in {
        "fastbatch": lambda rank: fb.BatchSampler(lengths, 16, rank=rank, world_size=8),
        "group_by_length": lambda rank: np.reshape(
            list(DistributedLengthGroupedSampler(16, None, 8, rank, lengths=listed)), (-1, 16)
        ),
        "batch_rebalance": lambda rank: BatchRebalanceSampler(listed, 16 * 8, 8, 1, rank=rank),
    }.items():
        ranks = [list(batches_of(rank)) for rank in range(8)]
        assert sorted(row for batches in ranks for batch in batches for row in batch) == list(range(len(lengths)))
        costs = np.array([[len(batch) * lengths[batch].max() for batch in batches] for batches in ranks])
        note(f"idle time at 8 ranks: {name}", f"%, {method}", 100 * np.mean(1 - costs.mean(axis=0) / costs.max(axis=0)))


@pytest.mark.parametrize("capacity", [512, 8192])
def test_pack(raced, note, wikipedia, capacity):
    obfd, listed = pytest.importorskip("lightbinpack").obfd, wikipedia.tolist()
    works = {"fastbatch": lambda: fb.pack(wikipedia, capacity), "LightBinPack obfd": lambda: obfd(listed, capacity)}
    packs = raced(race := f"pack 16.3M lengths: {capacity:,}", works, 3)
    assert len(packs["fastbatch"].indices) == sum(map(len, packs["LightBinPack obfd"])) == len(wikipedia)
    for name, own in packs.items():
        note(race, f"packs, {name}", len(own))


def test_mixture_memory(note):
    sizes, rows = (60_000_000, 100_000), []
    sources = {n: datasets.Dataset(pa.table({"id": np.arange(n, dtype=np.int32)}), fingerprint=str(n)) for n in sizes}
    added = peak_bytes_added(lambda: rows.extend(fb.Mixture(sources, 10**8, alpha=0.3).__getitems__(range(64))))
    assert len(rows) == 64
    note("mixture of 60M and 100k rows", "MB added", added / 1e6)
