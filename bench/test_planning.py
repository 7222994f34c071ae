import json
from functools import partial
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pytest
import sets
import torch
from mates import met_again, padding_in, spread_within
from memory import peak_bytes_added
from transformers.trainer_pt_utils import BatchRebalanceSampler, DistributedLengthGroupedSampler, LengthGroupedSampler

import fastbatch as fb

MILLION = 1_000_000


@pytest.fixture(scope="module")
def wikipedia():
    return sets.histogram_lengths("wikipedia_bert_512")


def dataset_of(lengths):
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    ids = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))
    return datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="made")


def first_batch(lengths):
    return next(iter(fb.BatchSampler(lengths, 64)))


def numpy_sort(lengths):
    shuffled = np.random.default_rng(0).permutation(len(lengths))
    return shuffled[np.argsort(lengths[shuffled].astype(np.uint16), kind="stable")][-64:].tolist()


@pytest.mark.parametrize("contender", ["fastbatch", "LengthGroupedSampler", "NumPy sort"])
@pytest.mark.usefixtures("in_turns")
def test_first_batch(timed, wikipedia, contender):
    lengths, listed = wikipedia[:MILLION], wikipedia[:MILLION].tolist()
    work = {
        "fastbatch": lambda: first_batch(lengths),
        "LengthGroupedSampler": lambda: list(islice(LengthGroupedSampler(64, lengths=listed), 64)),
        "NumPy sort": lambda: numpy_sort(lengths),
    }
    batch = timed("first batch of 1M rows", contender, work[contender], 2 if "Sampler" in contender else 30)
    assert lengths[batch].tolist() == [512] * 64


def two_parts(rows):
    generator = np.random.default_rng(0)
    return np.column_stack([generator.choice(sets.token_lengths(name), rows) for name in ("Dolly", "IMDb")])


@pytest.mark.parametrize("limit", [{"batch_size": 64}, {"max_tokens": 8192}], ids=str)
def test_first_batch_of_two_parts(raced, limit):
    """The peer knows one length a row, and is given their sum."""
    sizes, batches = two_parts(MILLION), {}
    listed = sizes.sum(axis=1).tolist()
    work = {
        "fastbatch": lambda: next(iter(fb.BatchSampler(sizes, **limit))),
        "LengthGroupedSampler": lambda: list(islice(LengthGroupedSampler(64, lengths=listed), 64)),
    }
    contenders = {name: lambda _, name=name: lambda: batches.update({name: work[name]()}) for name in work}
    raced(f"first batch of 1M rows in two parts: {', '.join(f'{k}={v}' for k, v in limit.items())}", contenders, 10)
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


@pytest.mark.parametrize("contender", ["fastbatch", "1M rows"])
@pytest.mark.usefixtures("in_turns")
def test_scaling(timed, note, wikipedia, contender):
    lengths = wikipedia if contender == "fastbatch" else wikipedia[:MILLION]
    assert (
        len(timed("first batch of 16.3M rows, per row", contender, lambda: first_batch(lengths), 8, len(lengths))) == 64
    )
    if contender == "fastbatch":
        note(
            "plan 16.3M rows", "bytes a row at the peak", peak_bytes_added(lambda: first_batch(lengths)) / len(lengths)
        )


@pytest.mark.parametrize("contender", ["fastbatch", "LengthGroupedSampler"])
def test_lengths(timed, contender):
    lengths = np.resize(sets.token_lengths("QNLI"), MILLION)
    dataset, ours = dataset_of(lengths), contender == "fastbatch"
    work = (lambda: fb.lengths_of(dataset)) if ours else lambda: LengthGroupedSampler(64, dataset).lengths
    assert np.array_equal(timed("lengths of 1M rows", contender, work, 20 if ours else 1), lengths)


@pytest.mark.parametrize("contender", ["fastbatch", "batch_rebalance"])
@pytest.mark.parametrize("name", sets.TEXT_SETS)
@pytest.mark.usefixtures("in_turns")
def test_split(timed, name, contender):
    lengths, size = sets.token_lengths(name).tolist(), sets.TEXT_SETS[name][1]
    work = {
        "fastbatch": lambda: list(fb.BatchSampler(lengths, size // 4, strategy="split", micro_batches=4)),
        "batch_rebalance": lambda: list(BatchRebalanceSampler(lengths, size, 1, 4, drop_last=False)),
    }
    batches = timed(f"plan split steps: {name}", contender, work[contender], 20)
    assert {row for batch in batches for row in batch} == set(range(len(lengths)))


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
    obfd, listed, race = (
        pytest.importorskip("lightbinpack").obfd,
        wikipedia.tolist(),
        f"pack 16.3M lengths: {capacity:,}",
    )
    work = {"fastbatch": lambda: fb.pack(wikipedia, capacity), "LightBinPack obfd": lambda: obfd(listed, capacity)}
    packs = {}

    def prepare(name, _):
        packs.pop(name, None)  # Freeing the last round's packs is not timed.
        return lambda: packs.update({name: work[name]()})

    raced(race, {name: partial(prepare, name) for name in work}, 3)
    assert len(packs["fastbatch"].indices) == sum(map(len, packs["LightBinPack obfd"])) == len(wikipedia)
    for name, own in packs.items():
        note(race, f"packs, {name}", len(own))


@pytest.mark.parametrize("contender", ["fastbatch", "TRL pack_dataset"])
def test_pack_tokens(timed, note, contender):
    """From a dataset of tokens to every token laid out in packs."""
    lengths = sets.histogram_lengths("squad_1_1_384")
    dataset, race = dataset_of(lengths), "pack SQuAD's tokens"
    if contender == "fastbatch":

        def work():
            table, collator = fb.Table(dataset), fb.PackingCollator(capacity=384)
            batches = (collator(table.__getitems__(rows)) for rows in fb.PackingSampler(fb.lengths_of(table), 384, 64))
            return np.sum(
                [(len(batch["input_ids"]), np.count_nonzero(batch["input_ids"])) for batch in batches], axis=0
            )

        packs, tokens = timed(race, contender, work, 3)
    else:
        from trl import pack_dataset

        packed = timed(race, contender, lambda: pack_dataset(dataset, 384), 3)
        packs, tokens = len(packed), fb.lengths_of(packed).sum()
    assert tokens == lengths.sum()
    note(race, f"packs, {contender}", int(packs))


def numbered_sources(large, small):
    return {
        n: datasets.Dataset(pa.table({"id": np.arange(n, dtype=np.int32)}), fingerprint=str(n)) for n in (large, small)
    }


@pytest.mark.parametrize("contender", ["fastbatch", "interleave_datasets"])
def test_first_row_of_a_mixture(timed, contender):
    sources = numbered_sources(6_000_000, 10_000)
    shares = np.array(list(sources)) ** 0.3 / sum(n**0.3 for n in sources)
    work = {
        "fastbatch": lambda: fb.Mixture(sources, int(6_000_000 / shares[0]), alpha=0.3)[0],
        "interleave_datasets": lambda: datasets.interleave_datasets(
            [*sources.values()], shares, 0, stopping_strategy="all_exhausted"
        )[0],
    }
    assert list(timed("first row of a mixture: 6M and 10k rows", contender, work[contender], 3)) == ["id"]


def test_mixture_memory(note):
    sources, rows = numbered_sources(60_000_000, 100_000), []
    added = peak_bytes_added(lambda: rows.extend(fb.Mixture(sources, 10**8, alpha=0.3).__getitems__(range(64))))
    assert len(rows) == 64
    note("mixture of 60M and 100k rows", "MB added", added / 1e6)
