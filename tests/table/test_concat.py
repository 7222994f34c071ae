import pickle

import numpy as np
import pyarrow as pa
import pytest

import fastbatch as fb


def shard(first, rows):
    numbers = range(first, first + rows)
    return {"input_ids": [[n] * (n % 5) for n in numbers], "label": [*numbers], "id": [f"row {n}" for n in numbers]}


def test_shards_of_any_kind_are_one_table(tmp_path):
    fb.save(shard(0, 3), tmp_path / "first")
    fb.save(shard(3, 4), tmp_path / "second", compression="zstd")
    parts = [fb.load(tmp_path / "first"), {}, fb.load(tmp_path / "second"), pa.table(shard(7, 2)), shard(9, 1)]
    whole, expected = fb.concat(iter(parts)), fb.Table(shard(0, 10))
    fb.save(whole, tmp_path / "whole")
    for table in (whole, pickle.loads(pickle.dumps(whole)), fb.load(tmp_path / "whole"), fb.concat([whole])):
        assert list(table) == list(expected)
        assert list(table.__getitems__([9, 0, 4, 4])) == list(expected.__getitems__([9, 0, 4, 4]))
        assert np.array_equal(fb.lengths_of(table), fb.lengths_of(expected))
        assert list(table.split(2)) == list(expected.split(2))
    assert len(fb.concat([])) == 0


def test_nothing_is_copied_and_saved_shards_pickle_as_their_paths(tmp_path):
    tokens = np.zeros(100_000, np.int32)
    fb.save({"input_ids": fb.Ragged(tokens, [0, 100_000])}, tmp_path / "shard")
    assert len(pickle.dumps(fb.concat([fb.load(tmp_path / "shard")] * 3))) < 2000
    whole = fb.concat([{"input_ids": fb.Ragged(tokens, [0, 2])}] * 2)
    tokens[0] = 7
    assert whole[1] == {"input_ids": [7, 0]}


def test_bad_tables():
    with pytest.raises(ValueError, match="column 'b' is in only one of the tables 0 and 1"):
        fb.concat([{"a": [1]}, {"a": [1], "b": [2]}])
    with pytest.raises(TypeError, match="a list of tables"):
        fb.concat(fb.Table({"a": [1]}))
