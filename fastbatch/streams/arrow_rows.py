"""A streaming dataset's rows, read from whole Arrow tables, which is many times as fast as one at a time."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import pyarrow as pa

from fastbatch.streams import upstream
from fastbatch.table.arrow import buffers_of, is_plain
from fastbatch.table.row_source import Row
from fastbatch.table.table import Table

# Our collators make the same batch of these, whether they are arrays or lists.
_OF_TOKENS = "input_ids", "attention_mask", "token_type_ids", "labels"


def rows_of_producer(source: Iterable[Row]) -> Iterable[Row]:
    """A data frame would give its columns, and a reader its batches. Any other source is left as it is."""
    if not hasattr(source, "__arrow_c_stream__"):
        return source
    if hasattr(source, "__len__"):
        return Table(source)
    return (row for batch in pa.RecordBatchReader.from_stream(source) for row in Table(batch))


def can_read_tables(dataset: object) -> bool:
    """Not if any of its values must be decoded, as images are."""
    if not upstream.is_streaming_dataset(dataset) or not upstream.has_stored_tables(dataset):
        return False
    return dataset.features is not None and all(map(is_plain, dataset.features.values()))


def in_arrow_format(dataset: Any) -> Any:
    return upstream.later_by(dataset.with_format("arrow"), dataset.epoch)


def rows_by_tables(dataset: Any, rows_a_table: int) -> Iterator[Row]:
    """The dataset's state is exact between two tables. Tokens are views of them, and all else is Python's."""
    for table in dataset.iter(rows_a_table):
        names = table.column_names
        for row in zip(*map(_values, names, table.columns), strict=True):
            yield dict(zip(names, row, strict=True))


def _values(name: str, chunks: pa.ChunkedArray) -> list[object]:
    column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    tokens, ends = (name in _OF_TOKENS and buffers_of(column)) or (None, None)
    if tokens is None or ends is None or tokens.dtype.kind == "f":
        return list(column.to_pylist())
    # A copy, so that a row which waits in the buffer holds on to this table, and not to its whole file.
    ids = tokens[ends[0] : ends[-1]].copy()
    return [ids[start:end] for start, end in pairwise((ends - ends[0]).tolist())]
