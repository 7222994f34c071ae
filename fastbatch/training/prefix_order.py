"""Ordering rows for inference, so that those that begin alike are in one batch."""

from collections.abc import Iterator, Mapping

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.plan import Plan
from fastbatch.planning.prefixes import sorted_by_prefix
from fastbatch.table.parts import token_columns, token_lines
from fastbatch.table.row_source import Row, RowSource
from fastbatch.table.sources import numbered_rows

# Tokens that are held and sorted at once. Rows that share are seldom further apart.
_WINDOW = 1 << 24


def in_prefix_order(source: RowSource, by_length: Plan, spec: BatchSpec, sizes: Array) -> Plan:
    """Orders the rows by their beginnings. The last batch stays, since it gives the plan its second width."""
    if len(by_length) < 3 or sizes.ndim > 1:
        return by_length
    last = by_length.offsets[-2]
    windows = _windows(source, np.sort(by_length.indices[:last]))
    order = np.concatenate([np.array(rows)[sorted_by_prefix(beginnings)[0]] for rows, beginnings in windows])
    starts = np.fromiter(_starts(sizes[order], spec), np.int64)
    return Plan(np.concatenate([order, by_length.indices[last:]]), np.concatenate([starts, by_length.offsets[-2:]]))


def texts_in(row: Row) -> list[str]:
    values = row.values() if isinstance(row, Mapping) else row if isinstance(row, (list, tuple)) else [row]
    return [value for value in values if isinstance(value, str)]


def _windows(source: RowSource, indices: Int64s) -> Iterator[tuple[list[int], list[Array]]]:
    """Rows' numbers with their ids, or with their bytes if they are raw text."""
    has_ids = token_columns(source)[:1] == ["input_ids"]
    rows, beginnings, size = list[int](), list[Array](), 0
    for number, row in numbered_rows(source.select({"input_ids", "attention_mask"}) if has_ids else source, indices):
        text = b"" if has_ids else "\n".join(texts_in(row)).encode(errors="replace")
        rows.append(number)
        beginnings.append(token_lines(row)[0] if has_ids else np.frombuffer(text, np.uint8))
        size += len(beginnings[-1])
        if size >= _WINDOW or number == indices[-1]:
            yield rows, beginnings
            rows, beginnings, size = [], [], 0


def _starts(sizes: Array, spec: BatchSpec) -> Iterator[int]:
    """Of batches of neighbours, each within both limits once it is padded."""
    start, widest = 0, 0
    yield start
    for row, width in enumerate(spec.cost.of_rows(sizes).tolist()):
        rows, widest = row + 1 - start, max(widest, width)
        if rows > 1 and (rows > (spec.batch_size or rows) or rows * widest > (spec.max_tokens or np.inf)):
            start, widest = row, width
            yield start
