"""Streams, stored columns, many shards, and `fastbatch report` on files of 5 GB."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import sets
import transformers
from lengths import lengths_like
from races.memory import settled_bytes, status_bytes
from races.models import dolly_rows
from results import OURS
from trl import pack_dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import fastbatch as fb

pytestmark = pytest.mark.timeout(1800)
FILE_BYTES = 5 * 10**9
# The peak that the system reports for a child starts at its parent's.
REPORT = """
import sys
from fastbatch.cli.main import main
status = main(["report", *sys.argv[1:], "--json"])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
sys.exit(status)
"""


@pytest.fixture
def fresh(tmp_path):
    """A new path for each call, so that nothing is found cached."""
    numbers = itertools.count()
    yield lambda: str(tmp_path / str(next(numbers)))
    shutil.rmtree(tmp_path)


def test_pack_a_stream(raced, tmp_path):
    """Dolly with its masks, from Parquet shards, in batches of 8 packs of 512. Both cut long rows."""
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    rows = datasets.Dataset.from_dict(dict(gpt2([row["prompt"] + row["output"] for row in dolly_rows()] * 3)))
    for shard in range(4):
        rows.to_parquet(tmp_path / f"{shard}.parquet")
    stream = datasets.load_dataset(str(tmp_path), split="train", streaming=True)

    def ours():
        batches = fb.BatchStream(stream, fb.PackingCollator(), 8, capacity=512, too_long="split")
        return sum(batch["input_ids"].numel() for batch in batches)

    def theirs():
        packs = iter(pack_dataset(stream, 512, "bfd_split"))
        collate = DataCollatorForLanguageModeling(0, padding_free=True)
        return sum(collate(batch)["input_ids"].numel() for batch in iter(lambda: [*itertools.islice(packs, 8)], []))

    works = {OURS: ours, "TRL's pack_dataset and collator": theirs}
    assert set(raced("pack a stream of 12,000 rows", works, 5).values()) == {4 * fb.lengths_of(rows).sum()}


def embed(batch):
    return {"embedding": np.ones((len(batch["text"]), 4096), np.float32)}


def spell(batch):
    return {"second": [list(text.encode()) for text in batch["text"]]}


def test_a_second_column(raced, fresh):
    """Beside 4,096 floats a row, which are already there."""
    texts = [row["text"] for row in sets.read_rows("single/banking77_train.csv")] * 3
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(path := fresh())
    base = datasets.load_from_disk(path)
    ours = fb.Table(base) | fb.precompute(base, embed, inputs=["text"], cache_dir=fresh())
    theirs = base.map(embed, batched=True, cache_file_name=f"{fresh()}.arrow")

    def mapped(data, **options):
        return data.map(spell, batched=True, cache_file_name=f"{fresh()}.arrow", **options)

    works = {
        OURS: lambda: ours | fb.precompute(ours, spell, inputs=["text"], cache_dir=fresh()),
        "a chained map": lambda: mapped(theirs),
        "a separate map, joined": lambda: datasets.concatenate_datasets(
            [theirs, mapped(base, remove_columns=["text"])], axis=1
        ),
    }
    # On an idle disk, or one contender would wait for what the last one left unwritten.
    works = {name: lambda _, work=work: os.sync() or work for name, work in works.items()}
    for result in raced("precompute a second column", works, 5, prepared=True).values():
        assert result["second"][:] == spell({"text": texts})["second"]
        assert len(result[7]["embedding"]) == 4096


def test_a_thousand_shards(note, fresh):
    offsets, folders = np.arange(0, 1_000_001, 500), [fresh() for _ in range(1000)]
    for shard, folder in enumerate(folders):
        fb.save({"input_ids": fb.Ragged(np.full(1_000_000, shard, np.uint16), offsets)}, folder)
    before, start, total, most = settled_bytes("RssAnon"), time.perf_counter(), 0, 0
    for number, batch in enumerate(fb.Loader(fb.concat(map(fb.load, folders)), fb.Collator(pad_token_id=0), 64)):
        total += int(batch["input_ids"][:, 0].sum())
        most = most if number % 1000 else max(most, status_bytes("RssAnon"))
    assert total == 2000 * sum(range(1000))
    work = "open 1,000 shards of 10⁹ tokens in all, and load an epoch"
    note(work, "seconds", time.perf_counter() - start)
    note(work, "MB of memory", round((most - before) / 1e6))


def chats(path):
    """Dolly's rows."""
    turns = ([("user", row["prompt"]), ("assistant", row["output"])] for row in dolly_rows())
    rows = [{"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns]
    lines = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    with path.open("wb") as file:
        file.writelines([lines] * (copies := FILE_BYTES // len(lines) + 1))
    return copies * len(rows)


def token_ids(path):
    """QNLI's lengths, so that there are many rows."""
    offsets = np.append(0, lengths_like("QNLI", 1_000_000).cumsum()).astype(np.int32)
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32))})
    with pyarrow.parquet.ParquetWriter(path, table.schema, compression="none", use_dictionary=False) as writer:
        for _ in range(copies := FILE_BYTES // table.nbytes + 1):
            writer.write_table(table)
    return copies * len(table)


@pytest.mark.parametrize(
    ("write", "suffix", "what"), [(chats, ".jsonl", "chats in JSON Lines"), (token_ids, ".parquet", "ids in Parquet")]
)
def test_a_report(note, tmp_path, write, suffix, what):
    rows, start = write(path := tmp_path / f"rows{suffix}"), time.perf_counter()
    run = subprocess.run([sys.executable, "-c", REPORT, path], capture_output=True, text=True)
    note(f"`fastbatch report` on 5 GB of {what}", "seconds", time.perf_counter() - start)
    path.unlink()
    assert json.loads(run.stdout)["rows"] == rows
    note(f"`fastbatch report` on 5 GB of {what}", "MB of memory", round(int(run.stderr.split()[-1]) * 1024 / 1e6))
