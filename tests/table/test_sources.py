"""Every kind of data answers alike as a source of rows."""

import numpy as np
import pyarrow as pa
import pytest

import fastbatch as fb
from fastbatch._core.cells import Cells, as_lists
from fastbatch.table.sources import source_of

ROWS = [{"input_ids": list(range(n)), "text": "é" * n, "label": n} for n in (3, 1, 4, 2)]


def mixture(*sources):
    return fb.Mixture(dict(enumerate(sources)), 4 * len(sources))


@pytest.mark.parametrize(
    ("data", "has_columns"),
    [
        (ROWS, False),
        (fb.Table(ROWS), True),
        (mixture(fb.Table(ROWS), pa.Table.from_pylist(ROWS)), True),
        (mixture(fb.Table(ROWS), ROWS), False),
        (mixture(mixture(fb.Table(ROWS)), fb.Table(ROWS)), True),
    ],
)
def test_sizes_cells_rows_and_select_agree_with_the_rows(data, has_columns):
    source, chosen = source_of(data), np.array([3, 0, 0, 2])
    expected = [data[row] for row in chosen]
    assert (len(source), source.names) == (len(data), list(ROWS[0]) if has_columns else None)
    assert source.rows(chosen) == expected
    assert source.sizes("input_ids", chosen).tolist() == [row["label"] for row in expected]
    assert source.sizes("input_ids").tolist() == [row["label"] for row in data]
    cells = {name: as_lists(of) if isinstance(of, Cells) else of for name, of in source.cells(chosen, chosen).items()}
    assert cells == {name: [row[name] for row in expected] for name in ROWS[0]}
    assert source.select({"label", "absent"}).rows(chosen) == [{"label": row["label"]} for row in expected]


def test_a_row_of_choices_has_one_length_however_it_is_held(tmp_path):
    choices = [np.zeros((4, n), np.int64) for n in (50, 100, 200)]
    fb.save({"input_ids": choices}, tmp_path / "table")
    for data in ({"input_ids": choices}, {"input_ids": [c.tolist() for c in choices]}, fb.load(tmp_path / "table")):
        assert fb.lengths_of(data).tolist() == [50, 100, 200]
    assert fb.lengths_of({"input_ids": np.zeros((2, 4, 9), np.int64)}).tolist() == [9, 9]
    assert fb.lengths_of({"frames": np.zeros((2, 4, 9))}, "frames").tolist() == [4, 4]


def test_a_subclass_that_changes_its_rows_is_not_read_past():
    class Shortened(fb.Table):
        def __getitems__(self, indices):
            return [{"input_ids": row["input_ids"][:1]} for row in super().__getitems__(indices)]

    assert source_of(Shortened(ROWS)).select({"input_ids"}).rows(np.array([0])) == [{"input_ids": [0]}]


def test_a_mixture_that_changes_its_rows_does_so_inside_another():
    class Shortened(fb.Mixture):
        def __getitem__(self, index):
            return {"input_ids": super().__getitem__(index)["input_ids"][:1]}

    assert list(mixture(Shortened({"a": fb.Table(ROWS)}, 4)).__getitems__(range(4))) == [{"input_ids": [0]}] * 4
