"""A file that is replaced under a table is found out in a spawned worker, whose parent does not hang."""

import os
import pickle

import datasets
import numpy as np
import pytest
from torch.utils.data import DataLoader

import fastbatch as fb

pytestmark = pytest.mark.timeout(120)


def first_in_a_spawned_worker(data):
    return next(iter(DataLoader(data, num_workers=1, multiprocessing_context="spawn", collate_fn=list)))


def mapped(path):
    np.arange(100_000, dtype=np.int32).tofile(path)
    return fb.Ragged(np.memmap(path, np.int32, "r"), np.arange(100_001))


def replace_one_token(path, at):
    tokens = np.fromfile(path, np.int32)
    tokens[at] = -1
    tokens.tofile(path.with_suffix(".new"))
    os.replace(path.with_suffix(".new"), path)


@pytest.mark.parametrize("hold", [lambda ragged: ragged, lambda ragged: fb.Table({"input_ids": ragged})])
def test_a_mapped_array(tmp_path, hold):
    data = hold(mapped(tmp_path / "tokens"))
    replace_one_token(tmp_path / "tokens", 20_000)
    with pytest.raises(ValueError, match="tokens was replaced"):
        first_in_a_spawned_worker(data)


def test_a_stored_pickle_is_checked_by_a_sample(tmp_path):
    pickled = pickle.dumps(mapped(tmp_path / "tokens"))
    assert pickle.loads(pickled)[7].tolist() == [7]
    replace_one_token(tmp_path / "tokens", 0)
    with pytest.raises(ValueError, match="tokens was replaced"):
        pickle.loads(pickled)


def test_a_saved_table_that_is_saved_over(tmp_path):
    fb.save({"input_ids": [[5] * 40] * 20_000}, tmp_path / "table")
    pieces = fb.load(tmp_path / "table").split(16)
    fb.save(pieces, tmp_path / "table")
    with pytest.raises(FileNotFoundError, match="load it again"):
        first_in_a_spawned_worker(pieces)


def test_a_datasets_file(tmp_path):
    for name in "ab":
        datasets.Dataset.from_dict({"name": [name]}).save_to_disk(tmp_path / name)
    table, (file,) = fb.Table(datasets.load_from_disk(tmp_path / "a")), (tmp_path / "a").glob("*.arrow")
    os.replace(tmp_path / "b" / file.name, file)
    with pytest.raises(ValueError, match="arrow was replaced"):
        first_in_a_spawned_worker(table)


def test_a_joined_table_of_a_shard_that_is_saved_over(tmp_path):
    fb.save({"input_ids": [[5]]}, tmp_path / "shard")
    whole = fb.concat([fb.load(tmp_path / "shard"), {"input_ids": [[6] * 40] * 20_000}])
    fb.save({"input_ids": [[7]]}, tmp_path / "shard")
    with pytest.raises(FileNotFoundError, match="load it again"):
        first_in_a_spawned_worker(whole)
