"""Each private name of `datasets` that tables lean on, so that an upgrade which moves one says so."""

import datasets

from fastbatch.table import upstream


def test_datasets_keeps_the_rows_that_it_selected_in_indices():
    dataset = datasets.Dataset.from_dict({"n": range(5)})
    assert upstream.row_numbers(dataset) is None
    assert upstream.row_numbers(dataset.select([4, 1])).to_pylist() == [4, 1]


def test_datasets_changes_its_fingerprint_with_its_transform():
    dataset = datasets.Dataset.from_dict({"n": range(5)})
    before = upstream.version_of(dataset)
    dataset.set_transform(dict)
    assert None is not before != upstream.version_of(dataset)
