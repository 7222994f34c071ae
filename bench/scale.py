"""Checks too large for CI: plans of 100M rows, a table of more than 2**31 tokens, and a million batches without a leak.

Usage: python bench/scale.py. It needs 6 GB of memory and 3 GB of disk.
"""

import tempfile
import time
from functools import partial
from statistics import median

import numpy as np
from lengths import lengths_like
from races.memory import peak_bytes_added, status_bytes

import fastbatch as fb


def check_plans_are_linear() -> None:
    kinds = {
        "one part": lambda sizes: fb.BatchSampler(sizes[:, 0], 64),
        "two parts": lambda sizes: fb.BatchSampler(sizes, 64),
        "two parts, budget": lambda sizes: fb.BatchSampler(sizes, max_tokens=8192),
        "packs": lambda sizes: fb.PackingSampler(sizes[:, 0], 8192),
    }
    sizes = np.tile(np.int32([lengths_like("Dolly", 10**6), lengths_like("IMDb", 10**6, seed=1)]).T, (100, 1))

    def seconds_of(kind: str, rows: int) -> float:
        start = time.perf_counter()
        assert len(kinds[kind](sizes[:rows]).plan().indices) == rows
        return time.perf_counter() - start

    for kind in kinds:
        seconds_of(kind, 1000)  # The first call imports torch.
        for rows in (10**6, 10**7, 10**8):
            peak = peak_bytes_added(partial(seconds_of, kind, rows))
            seconds = median(seconds_of(kind, rows) for _ in range(3))
            print(f"{kind}, {rows:,} rows: {seconds / rows * 1e9:.1f} ns and {peak / rows:.1f} bytes a row")


def check_many_tokens() -> None:
    rows, length = 2_200_000, 1000
    values = np.repeat((np.arange(rows) % 251).astype(np.uint8), length)
    table = fb.Table({"input_ids": fb.Ragged(values, np.arange(rows + 1) * length)})
    collator = fb.Collator(pad_token_id=0, return_tensors="np")
    with tempfile.TemporaryDirectory() as folder:
        fb.save(table, folder)
        for name, source, pieces in (
            ("in memory", table, 1),
            ("saved, loaded and split", fb.load(folder).split(500), 2),
        ):
            tokens = 0
            for batch in fb.BatchSampler(fb.lengths_of(source), 256):
                ids = collator(source.__getitems__(batch))["input_ids"]
                assert (ids == np.array(batch)[:, None] // pieces % 251).all()
                tokens += ids.size
            assert tokens == len(values) > 2**31
            print(f"{name}: all {tokens:,} tokens came back right")


def check_no_leak() -> None:
    rows = [{"input_ids": [5] * n, "label": 0.5, "id": str(n)} for n in range(1, 9)]
    arrays = [{"input_ids": np.ones(n, np.int32), "pixel_values": np.ones((n, 3), np.float32)} for n in range(1, 9)]
    table, collator = fb.Table(rows), fb.Collator(pad_token_id=0)
    packer = fb.PackingCollator(capacity=16, masking=fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=9))
    for turn in range(260_000):
        if turn == 10_000:
            before = status_bytes("RssAnon")
        collator(rows), collator(arrays), collator(table.__getitems__([7, 0, 3])), packer(rows)
    grown = status_bytes("RssAnon") - before
    print(f"1,000,000 batches: private memory grew by {grown:,} bytes")
    assert grown < 1_000_000


if __name__ == "__main__":
    check_plans_are_linear()
    check_many_tokens()
    check_no_leak()
