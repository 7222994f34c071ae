"""Work that once grew with something other than its size. Tests count what is done, and the benchmarks time it."""

import random
import tracemalloc

import datasets
import numpy as np
import pytest
import torch

import fastbatch as fb
from fastbatch.table import arrow


def cropping():
    def crop(batch):
        calls.append(len(batch["input_ids"]))
        rows = [row[random.randrange(20) :][: random.randrange(10, 20)] for row in batch["input_ids"]]
        return {"input_ids": rows, "labels": rows}

    calls = []
    return datasets.Dataset.from_dict({"input_ids": [[*range(40)]] * 200}).with_transform(crop), calls


def test_a_transform_runs_once_for_all_its_columns(tmp_path):
    dataset, calls = cropping()
    table = fb.Table(dataset) | {"number": range(200)}
    calls.clear()
    fb.save(table, tmp_path / "saved")
    assert sum(calls) == 200
    for saved in (fb.load(tmp_path / "saved"), fb.concat([table, table])):
        assert all(row["input_ids"] == row["labels"] for row in saved)
    assert [own.name for own in tmp_path.iterdir()] == ["saved"]
    assert len(list((tmp_path / "saved").glob("*.arrow"))) == 3


def test_rows_that_change_cannot_be_split_but_transformed_ones_can():
    with pytest.raises(ValueError, match=r"differs each time.*save the table"):
        fb.Table(cropping()[0]).split(4)
    steady = cropping()[0].with_transform(lambda batch: {"input_ids": batch["input_ids"], "labels": batch["input_ids"]})
    assert fb.Table(steady).split(30)[1] == {name: [*range(30, 40)] for name in ("input_ids", "labels")}


def test_saving_the_pieces_of_shuffled_books_takes_the_memory_of_the_books(tmp_path):
    books = datasets.Dataset.from_dict({"input_ids": np.arange(1_000_000).reshape(2, -1)}).shuffle(seed=0)
    tracemalloc.start()
    fb.save(fb.Table(books).split(2048), tmp_path / "saved")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
    assert sorted(token for row in fb.load(tmp_path / "saved")["input_ids"] for token in row) == [*range(1_000_000)]


def test_views_of_one_dataset_open_its_chunks_once(monkeypatch):
    whole, opened, stock = datasets.Dataset.from_dict({"input_ids": [[n] for n in range(90)]}), [], arrow.arrow_column
    others = whole.map(lambda row: {"input_ids": [-1]})
    monkeypatch.setattr(arrow, "arrow_column", lambda array: opened.append(1) or stock(array))
    views = [fb.Table(own.select(range(first, 90, 9))) for own in (whole, others) for first in range(9)]
    assert [view[1]["input_ids"] for view in views] == [[n] for n in range(9, 18)] + [[-1]] * 9
    assert len(opened) == 2


def test_a_formatted_dataset_is_saved_from_its_buffers(tmp_path, monkeypatch):
    dataset = datasets.Dataset.from_dict({"input_ids": [[5] * (n % 9) for n in range(1, 900)], "score": [0.5] * 899})
    expected, read, stock = list(dataset.with_format("torch")), [], arrow.DatasetColumn.values
    monkeypatch.setattr(arrow.DatasetColumn, "values", lambda *given: read.extend(given[1]) or stock(*given))
    fb.save(dataset.with_format("torch"), tmp_path / "saved")
    assert len(read) < 10
    torch.testing.assert_close(list(fb.load(tmp_path / "saved")), expected, check_dtype=False)
    assert fb.load(tmp_path / "saved")[0]["input_ids"].dtype == torch.int64


def test_a_null_row_that_was_filtered_out_makes_no_row_be_read(monkeypatch):
    dataset = datasets.Dataset.from_dict({"input_ids": [[5], None, [6, 7]]})
    with pytest.raises(ValueError, match="row 0 is null"):
        fb.lengths_of(dataset.select([1, 0]))
    kept = dataset.filter(lambda row: row["input_ids"] is not None)
    monkeypatch.setattr(arrow.ArrowColumn, "values", None)
    assert fb.lengths_of(kept).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fb.lengths_of([[1], 2]), "row 1 holds int"),
        (lambda: fb.lengths_of([{"input_ids": [[1], 2]}]), "row 0 has both lists and numbers"),
        (lambda: fb.Ragged([[1], [2, 3]], [0, 1, 2]), "flat array of numbers"),
        (lambda: (own := fb.BatchSampler([1], 1)).load_state_dict(own.state_dict() | {"earlier": [[]]}), "damaged"),
    ],
)
def test_errors_name_their_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
