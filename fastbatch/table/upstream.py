"""The private names of `datasets` that tables lean on. `tests/table/test_upstream.py` pins each."""

from typing import TYPE_CHECKING

import pyarrow as pa

if TYPE_CHECKING:
    from datasets import Dataset


def row_numbers(dataset: "Dataset") -> pa.ChunkedArray | None:
    """The stored row behind each row, after `shuffle`, `select` or `filter`."""
    return None if dataset._indices is None else dataset._indices.column(0)


def version_of(dataset: object) -> object:
    """Differs after a change in place, such as `set_transform`."""
    return getattr(dataset, "_fingerprint", None)
