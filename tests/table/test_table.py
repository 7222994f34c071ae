import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import quick

import fastbatch as fb

ROWS = [{"input_ids": list(range(i % 4)), "label": i, "score": i / 3, "text": f"é{i}"} for i in range(9)]


def sources():
    whole = pa.Table.from_pylist([ROWS[0], *ROWS, ROWS[0]])
    chunked = pa.concat_tables([whole.slice(1, 2), whole.slice(3, 0), whole.slice(3, 7)])
    ids = fb.Ragged(
        np.array([i for row in ROWS for i in row["input_ids"]], "u2"), np.cumsum([0] + [i % 4 for i in range(9)])
    )
    columns = chunked.to_pydict()
    return [
        ROWS,
        columns,
        chunked,
        fb.Table(ROWS),
        columns | {"input_ids": ids, "label": np.arange(9), "text": np.array(columns["text"])},
    ]


@pytest.mark.parametrize("source", sources())
def test_every_kind_of_source_gives_the_same_rows(source):
    for table in (fb.Table(source), pickle.loads(pickle.dumps(fb.Table(source)))):
        assert list(table) == [table[i] for i in range(-9, 0)] == ROWS
        assert table.__getitems__([8, 2, 8]) == [ROWS[8], ROWS[2], ROWS[8]]
        assert table.column_names == list(ROWS[0])
        assert table["text"][1:3] == ["é1", "é2"]
        assert fb.lengths_of(table).tolist() == [i % 4 for i in range(9)]


def test_buffers_are_shared_and_checked_on_every_read():
    values, offsets = np.arange(4), np.array([0, 1, 4])
    table = fb.Table({"ids": fb.Ragged(values, offsets)}).split(2, column="ids")
    values[3] = 99
    assert list(table["ids"]) == [[0], [1, 2], [99]]
    offsets[2] = 5
    with pytest.raises(ValueError, match="row 2: its offsets"):
        table[2]


def test_fixed_size_and_large_lists():
    fixed = pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)).slice(1)
    table = fb.Table({"fixed": fixed, "large": pa.array([[0.5], []], pa.large_list(pa.float32()))})
    assert list(table) == [{"fixed": [3, 4], "large": [0.5]}, {"fixed": [5, 6], "large": []}]
    assert fb.lengths_of(table, "fixed").tolist() == [2, 2]


def test_a_mapped_file_pickles_by_path(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(10**6))
    table = fb.Table({"ids": fb.Ragged(np.load(tmp_path / "ids.npy", mmap_mode="r")[5:], [0, 2, 3])})
    assert len(pickle.dumps(table)) < 2000
    assert list(pickle.loads(pickle.dumps(table))["ids"]) == [[5, 6], [7]]


def test_join():
    assert list(fb.Table({"a": [1, 2]}) | fb.Table({"b": ["x", "y"]})) == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
    with pytest.raises(ValueError, match="Both tables have the column 'a'"):
        fb.Table({"a": [1]}) | {"a": [2]}


@quick
@given(st.lists(st.lists(st.integers(0, 99), max_size=12), min_size=1, max_size=6), st.integers(1, 5))
def test_split_loses_no_token(rows, width):
    table = fb.Table(
        {
            "input_ids": rows,
            "tags": [list(map(str, row)) for row in rows],
            "id": range(len(rows)),
            "v": [[1] * 13] * len(rows),
        }
    )
    expected = [
        {"input_ids": row[at : at + width], "tags": list(map(str, row[at : at + width])), "id": i, "v": [1] * 13}
        for i, row in enumerate(rows)
        for at in range(0, max(len(row), 1), width)
    ]
    assert list(table.split(width)) == expected
    assert fb.lengths_of(table.split(width)).tolist() == [len(row["input_ids"]) for row in expected]


def test_empty_data():
    for source in ([], {"input_ids": []}, pa.table({"input_ids": pa.array([], pa.list_(pa.int32()))})):
        assert list(fb.Table(source)) == fb.lengths_of(fb.Table(source)).tolist() == []


def test_lengths_of_other_rows():
    assert fb.lengths_of([[1, 2], []]).tolist() == [2, 0]
    assert fb.lengths_of(pa.table({"input_ids": [[[1], [1, 2, 3]]]})).tolist() == [3]
    assert fb.lengths_of([{"frames": np.zeros((7, 80))}], "frames").tolist() == [7]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fb.Ragged([1, 2], [0, 2, 1]), ValueError, "row 1: its offsets decrease"),
        (lambda: fb.Ragged([1, 2], [0, 3]), ValueError, "row 0: its offsets"),
        (lambda: fb.Ragged(["a"], [0, 1]), ValueError, "flat array of numbers"),
        (lambda: fb.Table([{"a": [1]}, {"b": [1]}]), ValueError, "column 'a', row 1: the column is missing"),
        (lambda: fb.Table({"a": [[1], None]}), ValueError, "column 'a', row 1: found null"),
        (lambda: fb.Table({"a": [[1], [2, "x"]]}), ValueError, "column 'a', row 1: found text"),
        (lambda: fb.Table({"a": [[1], [2**63]]}), ValueError, "column 'a', row 1: a value overflows"),
        (lambda: fb.Table({"a": [1], "b": [1, 2]}), ValueError, "column 'b' has 2 rows"),
        (lambda: fb.Table(ROWS)[9], IndexError, "row 9 is out of range"),
        (lambda: fb.Table(ROWS).__getitems__([0, -1]), IndexError, "row -1 is out of range"),
        (lambda: fb.Table(ROWS).__getitems__([0.5]), IndexError, "integers"),
        (lambda: fb.Table(ROWS)["ids"], KeyError, "no column 'ids'"),
        (lambda: fb.lengths_of(pa.table({"input_ids": [[1], None]})), ValueError, "column 'input_ids', row 1 is null"),
        (lambda: fb.lengths_of([{"input_ids": "text"}]), ValueError, "column 'input_ids', row 0 holds str"),
        (lambda: fb.lengths_of(fb.Table(ROWS), "ids"), ValueError, "column 'ids' is missing"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
