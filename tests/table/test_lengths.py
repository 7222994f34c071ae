import numpy as np
import pyarrow as pa
import pytest

import fastbatch as fb

ROWS = [
    {"input_ids": [5] * n, "labels": [1] * (9 - n), "length": n, "seconds": n / 4, "text": "é" * n} for n in (3, 1, 8)
]


def saved(table, folder):
    fb.save(table, folder / "table")
    return fb.load(folder / "table")


@pytest.fixture(params=["rows", "Table", "Arrow", "saved", "columns", "Mixture"])
def hold(request, tmp_path):
    return {
        "rows": list,
        "Table": fb.Table,
        "Arrow": pa.Table.from_pylist,
        "saved": lambda rows: saved(fb.Table(rows), tmp_path),
        "columns": lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
        "Mixture": lambda rows: fb.Mixture({str(i): fb.Table([row]) for i, row in enumerate(rows)}, len(rows)),
    }[request.param]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("length", [1, 3, 8]),
        ("seconds", [0.25, 0.75, 2.0]),
        ("text", [1, 3, 8]),
        (("input_ids", "labels"), [[1, 8], [3, 6], [8, 1]]),
        (["labels"], [[1], [6], [8]]),
        (("seconds", "input_ids"), [[0.25, 1], [0.75, 3], [2, 8]]),
        (lambda row: len(row["text"].encode()), [2, 6, 16]),
        (lambda row: (row["length"], np.float32(0.5)), [[1, 0.5], [3, 0.5], [8, 0.5]]),
    ],
)
def test_columns_numbers_text_and_functions(hold, column, expected):
    found = fb.lengths_of(hold(ROWS), column)
    assert sorted(found.tolist()) == expected
    assert found.dtype == np.array(expected).dtype


@pytest.mark.parametrize("make", [np.ndarray.tolist, np.array], ids=["lists", "arrays"])
def test_choices_are_as_long_after_saving_as_before(tmp_path, make):
    table = fb.Table([{"input_ids": make(np.ones((4, n), np.int64))} for n in (50, 100, 200)])
    for data in (table, saved(table, tmp_path)):
        assert fb.lengths_of(data).tolist() == [50, 100, 200]
        assert fb.lengths_of(data, ["input_ids"]).tolist() == [[50] * 4, [100] * 4, [200] * 4]


@pytest.mark.parametrize(
    ("values", "column", "message"),
    [
        ([1, -2], "length", "column 'length', row 1 is -2"),
        ([1.5, float("nan")], "length", "column 'length', row 1 is nan"),
        ([1, None], "length", "column 'length', row 1.* null"),
        ([True, False], "length", "column 'length', row 0 holds bool"),
        (["12", "3.5"], "length", "numbers as text.*float"),
        ([1, 2], ("length", "absent"), "column 'absent' is missing"),
        ([1, 2], (), "column must be"),
        ([1, 0], lambda row: 1 / row["length"], "row 1: .*ZeroDivisionError"),
        ([1, 2], lambda row: [1] * row["length"], r"row 1: .*gave \[1, 1\]"),
        ([1, 2], lambda row: None, "row 0: .*gave None"),
    ],
)
@pytest.mark.parametrize("hold", [list, pa.Table.from_pylist])
def test_bad_input(hold, values, column, message):
    with pytest.raises(ValueError, match=message):
        fb.lengths_of(hold([{"length": value} for value in values]), column)


@pytest.mark.parametrize("hold", [list, fb.Table])
def test_a_few_rows_that_were_padded_beforehand_are_found_among_many(hold):
    rows = [{"input_ids": [5] * 9, "attention_mask": [1] * 9}] * 9001
    rows[77] = {"input_ids": [5] * 512, "attention_mask": [1] * 9 + [0] * 503}
    assert fb.report(hold(rows)).to_dict()["tokens"] == 9 * 9001


def test_among_several_columns_digits_are_text():
    assert fb.lengths_of([{"question": "6 x 7", "answer": "42"}], ("question", "answer")).tolist() == [[5, 2]]
