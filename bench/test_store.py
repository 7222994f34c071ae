"""Precomputed columns, and tables on disk."""

import itertools
import os
import shutil
from collections import deque

import datasets
import numpy as np
import pytest
import sets
from memory import settled_bytes, status_bytes

import fastbatch as fb

datasets.disable_progress_bars()


@pytest.fixture
def fresh(tmp_path):
    """A new path for each call, so that nothing is found cached."""
    numbers = itertools.count()
    yield lambda: str(tmp_path / str(next(numbers)))
    shutil.rmtree(tmp_path)


def embed(batch):
    return {"embedding": np.ones((len(batch["text"]), 4096), np.float32)}


def count(batch):
    return {"second": [len(text) for text in batch["text"]]}


def spell(batch):
    return {"second": [list(text.encode()) for text in batch["text"]]}


def test_second_column(raced, fresh):
    """Beside 4,096 floats a row, which are already there."""
    texts = [row["text"] for row in sets.read_rows("single/banking77_train.csv")] * 3
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(path := fresh())
    base = datasets.load_from_disk(path)
    ours = fb.Table(base) | fb.precompute(base, embed, inputs=["text"], cache_dir=fresh())
    theirs = base.map(embed, batched=True, cache_file_name=f"{fresh()}.arrow")

    def on_an_idle_disk(work):
        """Or else one contender would wait for what the last one left unwritten."""
        return lambda _: os.sync() or work

    def contenders(cheap):
        def mapped(data, **options):
            return data.map(cheap, batched=True, cache_file_name=f"{fresh()}.arrow", **options)

        return {
            "fastbatch": lambda: ours | fb.precompute(ours, cheap, inputs=["text"], cache_dir=fresh()),
            "chained map": lambda: mapped(theirs),
            "separate map + concatenate": lambda: datasets.concatenate_datasets(
                [theirs, mapped(base, remove_columns=["text"])], axis=1
            ),
        }

    for kind, cheap in (("a number", count), ("token ids", spell)):
        works = {name: on_an_idle_disk(work) for name, work in contenders(cheap).items()}
        for result in raced(f"second column: {kind}", works, 5, prepared=True).values():
            assert result["second"][:] == cheap({"text": texts})["second"]
            assert len(result[7]["embedding"]) == 4096


def test_a_loaded_gigabyte(raced, note, fresh):
    """The file is in the page cache."""
    offsets = np.append(0, sets.histogram_lengths("wikipedia_bert_512")[:1_000_000].cumsum())
    table = fb.Table({"input_ids": fb.Ragged(np.arange(offsets[-1], dtype=np.int32), offsets)})
    fb.save(table, folder := fresh())
    before, loaded = settled_bytes("RssAnon"), fb.load(folder)
    note("load 1 GB", "MB of private memory added", (status_bytes("RssAnon") - before) / 1e6)
    batches, collator = list(fb.BatchSampler(fb.lengths_of(table), 32))[:5000], fb.Collator(pad_token_id=0)

    def last_batch(own):
        return lambda: deque((collator(own.__getitems__(rows)) for rows in batches), 1)[0]["input_ids"]

    works = {"fastbatch": last_batch(loaded), "one in memory": last_batch(table)}
    ours, theirs = raced("batch from a loaded table", works, 7, len(batches)).values()
    assert ours.equal(theirs)
