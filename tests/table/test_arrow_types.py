import pickle

import numpy as np
import pyarrow as pa
import pytest

import fastbatch as fb

COLUMNS = {"input_ids": [[5, 6], [7], [8, 9, 4]], "text": ["a", "b", "c"]}


class Producer:
    def __arrow_c_stream__(self, requested_schema=None):
        return pa.table(COLUMNS).__arrow_c_stream__(requested_schema)


def polars():
    return pytest.importorskip("polars").DataFrame(COLUMNS)


def duckdb():
    return pytest.importorskip("duckdb").from_arrow(pa.table(COLUMNS))


def pandas():
    return pytest.importorskip("pandas").DataFrame(COLUMNS, index=[9, 4, 2])


@pytest.mark.parametrize("make", [Producer, polars, duckdb, pandas])
def test_any_producer_gives_the_same_rows(make, tmp_path):
    fb.save(make(), tmp_path / "saved")
    assert list(fb.Table(make())) == list(fb.load(tmp_path / "saved")) == list(fb.Table(COLUMNS))
    assert fb.lengths_of(make()).tolist() == [2, 1, 3]


TENSORS = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
KINDS = {
    "tensors": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS),
    "permuted tensors": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS.transpose(0, 2, 1)),
    "list view": lambda: pa.ListViewArray.from_arrays([3, 0, 1, 0], [2, 4, 0, 1], [1, 2, 3, 4, 5]),
    "list view with null": lambda: pa.array([[1], None, [2, 3], []], pa.large_list_view(pa.int64())),
    "string view": lambda: pa.array(["a", "b" * 40, None, ""], pa.string_view()),
    "uuid": lambda: pa.array([bytes([n] * 16) for n in range(4)], pa.uuid()),
    "bool8": lambda: pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, 2, 0], pa.int8())),
}


@pytest.mark.parametrize("name", KINDS)
def test_extension_and_view_types_keep_their_meaning(name, tmp_path):
    array = KINDS[name]()
    expected = array.to_numpy_ndarray().tolist() if "tensors" in name else array.to_pylist()
    table = fb.Table(pa.table({"x": pa.chunked_array([array[:1], array[1:]])}))
    fb.save(table, tmp_path / "saved")
    for own in (table, fb.load(tmp_path / "saved"), pickle.loads(pickle.dumps(table))):
        assert [row.tolist() if "tensors" in name else row for row in own["x"]] == expected


@pytest.mark.parametrize("values", [[[5] * 100] * 2000, ["text" * 100] * 2000])
def test_slices_pickle_only_their_own_rows(values):
    whole = pa.array(values)
    sliced = fb.Table({"x": pa.chunked_array([whole[start : start + 20] for start in range(0, 2000, 20)])})
    pickled = pickle.dumps(sliced)
    assert len(pickled) < 2 * len(pickle.dumps(fb.Table({"x": whole})))
    assert list(pickle.loads(pickled)["x"]) == values
