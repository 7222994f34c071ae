"""A streaming dataset's rows, read from whole Arrow tables, which is many times as fast as one at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import pyarrow as pa

from fastbatch.streams import upstream
from fastbatch.table.row_source import Row

# Our collators make the same batch of these, whether they are arrays or lists.
_OF_TOKENS = "input_ids", "attention_mask", "token_type_ids", "labels"


def can_read_tables(dataset: object) -> bool:
    """Not if any of its values must be decoded, as images are."""
    if not upstream.is_streaming_dataset(dataset) or not upstream.has_stored_tables(dataset):
        return False
    return dataset.features is not None and all(map(_is_plain, dataset.features.values()))


def _is_plain(feature: Any) -> bool:
    inner = getattr(feature, "feature", None)
    return type(feature).__name__ in ("Value", "ClassLabel") if inner is None else _is_plain(inner)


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
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if name in _OF_TOKENS and is_list and pa.types.is_integer(column.type.value_type) and not column.null_count:
        tokens, ends = column.flatten(), column.offsets.to_numpy()
        if not tokens.null_count:
            # A copy, so that a row which waits in the buffer holds on to this table, and not to its whole file.
            flat, bounds = tokens.to_numpy().copy(), (ends - ends[0]).tolist()
            return [flat[start:end] for start, end in pairwise(bounds)]
    return list(column.to_pylist())
