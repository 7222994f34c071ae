"""Finding a batch's inputs, masks and labels among its columns."""

import numpy as np

from fastbatch._core.arguments import Int64s
from fastbatch._core.cells import Cells
from fastbatch._core.lists import read_tokens
from fastbatch.table.source import Columns

LABELS = ("labels", "label", "label_ids")


def real_tokens(mask: Cells) -> Int64s:
    """How many values of each line are not zero."""
    before: Int64s = np.append(0, mask.flat().astype(bool).cumsum())[np.append(0, mask.lengths().cumsum())]
    return np.diff(before)


def required_inputs(columns: Columns, rows: Int64s | None) -> Cells:
    if "input_ids" not in columns:
        raise ValueError(f"column 'input_ids' is missing from the rows, which have {list(columns)}. Tokenize first.")
    return read_tokens(columns["input_ids"], "input_ids", rows)


def token_mask(columns: Columns, name: str, inputs: Cells, rows: Int64s | None) -> Cells:
    """It stays in the columns as cells, so that it is read once."""
    cells = columns[name] = read_tokens(columns[name], name, rows)
    cells.check_aligned(inputs)
    return cells


def labels_in(columns: Columns) -> bool:
    """Renames them to `labels`, as models call them. A column of only None, as test sets have, is left out."""
    names = [name for name in LABELS if name in columns]
    for name in names:
        values = columns.pop(name)
        if isinstance(values, list) and all(value is None for value in values):
            continue
        if name != "labels" and "labels" in columns:
            raise ValueError(f"The rows have the columns {names}, which all mean labels. Remove all but one.")
        columns["labels"] = values
    return "labels" in columns
