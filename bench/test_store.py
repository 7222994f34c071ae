import itertools
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import sets
from memory import status_bytes

import fastbatch as fb
from fastbatch.store import column_files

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


@pytest.mark.parametrize("contender", ["fastbatch", "chained map", "separate map + concatenate"])
@pytest.mark.parametrize(("kind", "cheap"), [("a number", count), ("token ids", spell)])
@pytest.mark.usefixtures("in_turns")
def test_second_column(timed, fresh, kind, cheap, contender):
    """Beside 4,096 floats a row, which are already there."""
    texts = [row["text"] for row in sets.read_rows("single/banking77_train.csv")] * 3
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(path := fresh())
    base = datasets.load_from_disk(path)
    if contender == "fastbatch":
        wide = fb.Table(base) | fb.precompute(base, embed, inputs=["text"], cache_dir=fresh())
    else:
        wide = base.map(embed, batched=True, cache_file_name=f"{fresh()}.arrow")
    work = {
        "fastbatch": lambda: wide | fb.precompute(wide, cheap, inputs=["text"], cache_dir=fresh()),
        "chained map": lambda: wide.map(cheap, batched=True, cache_file_name=f"{fresh()}.arrow"),
        "separate map + concatenate": lambda: datasets.concatenate_datasets(
            [wide, base.map(cheap, batched=True, remove_columns=["text"], cache_file_name=f"{fresh()}.arrow")], axis=1
        ),
    }
    result = timed(f"second column: {kind}", contender, work[contender], 5)
    assert list(result["second"]) == cheap({"text": texts})["second"]
    assert len(result[7]["embedding"]) == 4096


@pytest.mark.parametrize("contender", ["fastbatch", "the other choice"])
@pytest.mark.parametrize("size", [128, 3200, 4096, 65536])
def test_small_columns(timed, note, fresh, monkeypatch, size, contender):
    """With zstd. The other choice compresses what we store plain, and stores plain what we compress."""
    if contender != "fastbatch":
        compresses = size > column_files.LARGEST_PLAIN
        monkeypatch.setattr(column_files, "_worth_compressing", lambda *_: not compresses)
    lengths = np.resize(sets.token_lengths("GSM8K"), size // 8)
    table, paths = fb.Table({f"column {i}": lengths for i in range(300)}), []
    race = f"save 300 columns of {size:,} bytes"
    timed(
        race, contender, lambda: fb.save(table, paths[-1], compression="zstd"), 9, setup=lambda: paths.append(fresh())
    )
    assert list(fb.load(paths[-1])["column 299"]) == lengths.tolist()
    note(race, f"KiB on disk, {contender}", sum(path.stat().st_blocks for path in Path(paths[-1]).iterdir()) // 2)


@pytest.fixture(scope="module")
def gigabyte(tmp_path_factory):
    offsets = np.append(0, sets.histogram_lengths("wikipedia_bert_512")[:1_000_000].cumsum())
    table = fb.Table({"input_ids": fb.Ragged(np.arange(offsets[-1], dtype=np.int32), offsets)})
    folder = tmp_path_factory.mktemp("gigabyte")
    fb.save(table, folder)
    yield table, folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("contender", ["fastbatch", "reading the file"])
def test_load(timed, note, gigabyte, contender):
    """The file is in the page cache, which favours reading it."""
    table, folder = gigabyte
    if contender == "fastbatch":
        before, loaded = status_bytes("RssAnon"), fb.load(folder)
        note("load 1 GB", "MB of private memory added", (status_bytes("RssAnon") - before) / 1e6)
        assert timed("load 1 GB", contender, lambda: fb.load(folder))[-1] == loaded[-1] == table[-1]
    else:
        assert len(timed("load 1 GB", contender, lambda: np.fromfile(next(folder.glob("*.arrow")), np.uint8))) > 10**9


@pytest.mark.parametrize("contender", ["fastbatch", "one in memory"])
@pytest.mark.usefixtures("in_turns")
def test_batches_from_a_loaded_table(timed, gigabyte, contender):
    table = fb.load(gigabyte[1]) if contender == "fastbatch" else gigabyte[0]
    batches, collator = list(fb.BatchSampler(fb.lengths_of(table), 32)), fb.Collator(pad_token_id=0)

    def epoch():
        for rows in batches:
            batch = collator(table.__getitems__(rows))
        return batch

    last = timed("batch from a loaded table", contender, epoch, 2, len(batches))
    assert last["input_ids"].equal(collator([gigabyte[0][row] for row in batches[-1]])["input_ids"])
