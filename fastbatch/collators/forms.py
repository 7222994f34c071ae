"""The forms in which a batch is handed over, made into columns."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fastbatch._core.arguments import Int64s
from fastbatch._core.cells import Cells, as_lists
from fastbatch._core.lists import rank_of
from fastbatch.table.arrow import is_dataset
from fastbatch.table.columns import has_items, is_sequence
from fastbatch.table.media import MEDIA, OPTIONAL, TOKEN_KINDS, transposed
from fastbatch.table.row_source import Columns, Row
from fastbatch.table.sources import Rows, source_of
from fastbatch.table.table import Table

# Rows, or the same by column.
Given = Iterable[Row] | Mapping[str, Any]
_MEDIA = frozenset(MEDIA)
# The axes that these have in a row. A processor's output for one row has one more, of length 1.
_AXES = dict.fromkeys(["input_ids", "attention_mask", "labels", "input_values"], 1) | TOKEN_KINDS


def columns_of(batch: Given, has_choices: bool = True) -> tuple[Columns, Int64s | None]:
    """A new dict of a batch's columns, and the rows' numbers in their dataset if those are known.

    With `has_choices`, a row of text whose ids are nested is one of multiple choice, even with a single choice.
    """
    # Once made, the row dicts may have been changed by a collator that wraps ours.
    if type(batch) is Rows and batch.unread:
        columns, numbers = batch.source.cells(batch.indices, batch.indices), batch.indices
    elif type(batch) is list and batch and type(batch[0]) is dict:
        columns, numbers = transposed(batch), None
    else:
        columns, numbers = _of_another_form(batch), None
    if not _MEDIA.isdisjoint(columns):
        _take_out_of_their_batches(columns)
        if "input_ids" in columns:
            _fill_in_text_rows(columns)
    elif not has_choices and type(ids := columns.get("input_ids")) is list and _is_batch_of_one(ids[0], 1):
        _take_out_of_their_batches(columns)
    return columns, numbers


def _of_rows(rows: list[Any]) -> Columns:
    if rows and is_sequence(rows[0]) and rank_of(rows[:1]) == 1:
        return {"input_ids": rows}
    return transposed(rows)


def _of_another_form(batch: Any) -> Columns:
    if isinstance(batch, list):
        return _of_rows(list(batch))
    if isinstance(batch, (pa.Table, pa.RecordBatch, Table)) or is_dataset(batch):
        source, every = source_of(Table(batch)), np.arange(len(batch), dtype=np.int64)
        return source.cells(every, every) if len(every) else {}
    if hasattr(batch, "iloc"):
        batch = {name: [*map(_as_lists, batch[name].tolist())] for name in batch}
    if not isinstance(batch, Mapping):
        return _of_rows(list(batch))
    columns: dict[str, Any] = {}
    for name, values in batch.items():
        if not has_items(values):
            raise ValueError(
                f"column {name!r} holds {repr(values)[:40]}, not a value for each row. Put a single row in a list."
            )
        columns[name] = values.to_pylist() if isinstance(values, (pa.Array, pa.ChunkedArray)) else list(values)
        if len(columns[name]) != len(columns[first := next(iter(columns))]):
            raise ValueError(
                f"column {name!r} has {len(values):,} rows and column {first!r} has {len(columns[first]):,}. "
                "Give every column a value for each row: call a processor on one row at a time."
            )
    return columns if any(columns.values()) else {}


def _is_batch_of_one(value: Any, axes: int) -> bool:
    return is_sequence(value) and len(value) == 1 and rank_of([value]) == axes + 1


def _has_one_line(value: Any, tokens: int) -> bool:
    return is_sequence(value) and len(value) == 1 and is_sequence(value[0]) and len(value[0]) == tokens


def _as_lists(value: object) -> object:
    """pandas holds nested lists as arrays of arrays."""
    return [*map(_as_lists, value)] if isinstance(value, np.ndarray) and value.dtype.hasobject else value


def _take_out_of_their_batches(columns: Columns) -> None:
    ids = columns.get("input_ids")
    for position, row in enumerate(ids if isinstance(ids, list) else ()):
        if _is_batch_of_one(row, 1):
            for name, values in columns.items():
                is_other = name not in OPTIONAL and name not in _AXES
                if is_other and isinstance(values, list) and _has_one_line(values[position], len(row[0])):
                    columns[name] = [*values[:position], values[position][0], *values[position + 1 :]]
    # Beside tokens, the first axis of features counts clips. CLAP's, which come with `is_longer`, have channels.
    is_speech = "input_ids" not in columns and "is_longer" not in columns
    for name, axes in (_AXES | ({"input_features": 2} if is_speech else {})).items():
        if isinstance(given := columns.get(name), list):
            columns[name] = [value[0] if _is_batch_of_one(value, axes) else value for value in given]


def _fill_in_text_rows(columns: Columns) -> None:
    """Leaves out the media that no row has, as a processor does."""
    for name, values in list(columns.items()):
        if name in OPTIONAL and isinstance(values, Cells) and not values.longest:
            del columns[name]
        elif isinstance(values, Cells):
            continue
        elif name in OPTIONAL and all(value is None or (is_sequence(value) and not len(value)) for value in values):
            del columns[name]
        elif name in TOKEN_KINDS and any(value is None for value in values):
            ids = columns["input_ids"]
            rows: list[Any] = as_lists(ids) if isinstance(ids, Cells) else ids
            zeros = (np.zeros((0 if row is None else len(row), 1, 1)[: TOKEN_KINDS[name]], int) for row in rows)
            columns[name] = [none if value is None else value for value, none in zip(values, zeros, strict=True)]
