"""A row may hold several documents, and say where each begins."""

from collections.abc import Mapping

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.cells import Cells, place
from fastbatch._core.lists import read_tokens
from fastbatch.table.row_source import Columns

# Columns that list the documents' lengths, or their ends.
LISTS = "seq_lengths", "cu_seqlens", "cu_seq_lens", "cu_seq_lens_q", "cu_seq_lens_k"
# Columns with a value for each token, which changes or restarts with the document.
MARKS = "position_ids", "seq_idx", "document_ids"
BOUNDS = frozenset([*LISTS, *MARKS])


def listed_in(columns: Columns, rows: Int64s | None) -> dict[str, Cells]:
    return {name: read_tokens(columns[name], name, rows) for name in LISTS if name in columns}


def inner_starts(lengths: Int64s, listed: Mapping[str, Cells], marks: Mapping[str, Array]) -> Int64s:
    """Among the real tokens of all rows, end to end: those that begin a document, but not a row."""
    ends = lengths.cumsum()
    begins = np.zeros(int(ends[-1]) + 1, bool)
    for name, values in marks.items():
        if name == "position_ids":
            firsts = np.append(values, 0)[ends - lengths].repeat(lengths)
            begins[1:-1] |= (values[1:] <= values[:-1]) & (values[1:] <= firsts[1:])
        else:
            begins[1:-1] |= values[1:] != values[:-1]
    for name, cells in listed.items():
        for row, ids in enumerate(np.split(cells.flat(), cells.lengths().cumsum()[:-1])):
            bounds = np.append(0, ids.cumsum() if name == "seq_lengths" else ids)
            if bounds[-1] != lengths[row] or (np.diff(bounds) < 0).any():
                raise ValueError(
                    f"{place(name, cells.rows, row)} does not add up to the row's {lengths[row]:,} tokens. "
                    "Make it anew after cutting rows, or remove the column."
                )
            begins[ends[row] - lengths[row] + bounds] = True
    begins[0] = begins[ends] = False
    return np.flatnonzero(begins)
