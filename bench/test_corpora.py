"""Streams, many shards, and work that must grow no faster than its size."""

import pickle
import signal
import time
from itertools import islice
from statistics import median

import datasets
import numpy as np
import pyarrow as pa
import pytest
import sets
import transformers
from memory import settled_bytes, status_bytes
from models import dolly_rows

import fastbatch as fb

pytestmark = pytest.mark.timeout(1200)
COLLATOR = fb.Collator(pad_token_id=0)


def dataset_of(lengths):
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    tokens = np.random.default_rng(0).integers(1, 50_000, offsets[-1], np.int32)
    return datasets.Dataset(pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)}))


def test_pack_a_stream(raced, note, tmp_path):
    """Dolly with its masks, from Parquet shards, in batches of 8 packs of 512. All cut long rows."""
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    rows = datasets.Dataset.from_dict(dict(gpt2([row["prompt"] + row["output"] for row in dolly_rows()] * 3)))
    for shard in range(4):
        rows.to_parquet(tmp_path / f"{shard}.parquet")
    stream = datasets.load_dataset(str(tmp_path), split="train", streaming=True)

    def ours():
        batches = fb.BatchStream(stream, fb.PackingCollator(), 8, capacity=512, too_long="split")
        return sum(batch["input_ids"].numel() for batch in batches)

    def theirs():
        packs, collate = (
            iter(pack_dataset(stream, 512, "bfd_split")),
            DataCollatorForLanguageModeling(0, padding_free=True),
        )
        return sum(collate(own)["input_ids"].numel() for own in iter(lambda: [*islice(packs, 8)], []))

    works = {
        "fastbatch": ours,
        "TRL pack_dataset and its collator": theirs,
        "only reading it": lambda: sum(len(row["input_ids"]) for row in stream),
    }
    assert set(raced("pack a stream", works, 5).values()) == {4 * fb.lengths_of(rows).sum()}
    rows = [{"input_ids": [1] * n} for n in sets.token_lengths("Dolly")]
    packs = fb.BatchStream(rows, fb.PackingCollator(capacity=512), capacity=512, buffer_size=200, too_long="split")
    note("Dolly in a buffer of 200", "% full", 100 * np.mean([batch["input_ids"].float().mean() for batch in packs]))


def test_a_thousand_shards(raced, note, tmp_path):
    offsets = np.arange(0, 1_000_001, 500)
    for shard in range(1000):
        fb.save({"input_ids": fb.Ragged(np.full(1_000_000, shard, np.uint16), offsets)}, tmp_path / str(shard))

    def opened(shards):
        return fb.concat(fb.load(tmp_path / str(shard)) for shard in range(shards))

    before, start = settled_bytes("RssAnon"), time.perf_counter()
    corpus = opened(1000)
    note("1,000 shards of 10⁹ tokens", "seconds to open", time.perf_counter() - start)
    loader, total, most = fb.Loader(corpus, COLLATOR, 64), 0, 0
    for number, batch in enumerate(loader):
        total, most = (
            total + int(batch["input_ids"][:, 0].sum()),
            most if number % 1000 else max(most, status_bytes("RssAnon")),
        )
    assert total == 2000 * sum(range(1000))
    note("1,000 shards of 10⁹ tokens", "MB of private memory added", (most - before) / 1e6)
    raced("ten times as many: shards", {"fastbatch": lambda: opened(1000), "a tenth": lambda: opened(100)}, 3)


class Endless:
    """It knows its place."""

    read = 0

    def __iter__(self):
        while True:
            self.read += 1
            yield {"input_ids": [5] * (self.read % 50 + 1)}

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def through(rows):
    """Packs so many rows, and returns the private memory on the way."""
    source, memory = Endless(), []
    for number, _ in enumerate(fb.BatchStream(source, fb.PackingCollator(), 8, capacity=512)):
        memory += [] if number % 500 else [status_bytes("RssAnon")]
        if source.read >= rows:
            return memory


def test_a_long_stream(note):
    settled_bytes("RssAnon")
    memory = through(10_000_000)
    note("a stream of 10M rows", "MB added after its first 1M", (max(memory) - memory[len(memory) // 10]) / 1e6)


def test_ten_times_the_rows(raced):
    """Both are long enough to meet Python's full collections of garbage."""
    works = {"fastbatch": lambda: through(1_000_000), "a tenth": lambda: through(100_000)}
    assert all(raced("ten times as many: rows", works, 3).values())


def test_many_sources(raced, note):
    whole = dataset_of(np.full(1_000_000, 3))
    views = {str(view): whole.select(np.arange(view, len(whole), 1000)) for view in range(1000)}
    tables = {str(source): fb.Table({"input_ids": [[5]] * (100 + source)}) for source in range(3000)}

    def first_batch(sources):
        start, mixture = time.perf_counter(), fb.Mixture(sources, 100_000, alpha=0.3)
        assert len(next(iter(fb.Loader(mixture, COLLATOR, 64)))["input_ids"]) == 64
        return time.perf_counter() - start

    note("mixture: 1,000 views, to the first batch", "seconds", median(first_batch(views) for _ in range(3)))
    note("mixture: 3,000 sources, to the first batch", "seconds", median(first_batch(tables) for _ in range(3)))
    few = dict(islice(tables.items(), 300))
    raced(
        "ten times as many: sources", {"fastbatch": lambda: first_batch(tables), "a tenth": lambda: first_batch(few)}, 3
    )


def test_cliffs(raced, tmp_path):
    plain = dataset_of(np.resize(sets.token_lengths("QNLI"), 200_000))
    column = plain.data.column(0).chunk(0)
    with_null = datasets.Dataset(pa.table({"input_ids": pa.concat_arrays([pa.nulls(1, column.type), column])}))
    filtered = (
        own.filter(lambda rows: [row is not None for row in rows], input_columns="input_ids", batched=True)
        for own in (with_null, plain)
    )
    sliced = fb.Table({"input_ids": pa.chunked_array([column[at : at + 2000] for at in range(0, 200_000, 2000)])})
    # name: (the work, its awkward input, its plain one)
    cases = {
        "save in the torch format": (lambda own: fb.save(own, tmp_path / "saved"), plain.with_format("torch"), plain),
        "lengths after a null row is filtered": (fb.lengths_of, *filtered),
        "pickle slices": (pickle.dumps, sliced, fb.Table({"input_ids": column})),
    }
    for name, (work, *both) in cases.items():
        ours, theirs = (lambda work=work, own=own: work(own) for own in both)
        raced(f"cliff: {name}", {"fastbatch": ours, "the plain case": theirs}, 5)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_ctrl_c(note):
    sampler = fb.BatchSampler(
        np.resize(sets.token_lengths("QNLI"), 20_000_000), 8, strategy="split", micro_batches=4, world_size=512
    )
    before, start = signal.signal(signal.SIGVTALRM, signal.default_int_handler), time.process_time()
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)
    with pytest.raises(KeyboardInterrupt):
        sampler.plan()
    signal.signal(signal.SIGVTALRM, before)
    note("Ctrl-C in planning 20M rows", "seconds", max(time.process_time() - start - 1, 0))
