"""What a dataset holds, as far as a sample shows it."""

from collections.abc import Mapping

import numpy as np

from fastbatch.common.randomness import fixed_random_state
from fastbatch.table.contents import Contents, changed_columns, contents_of, in_words
from fastbatch.table.media import MEDIA
from fastbatch.table.row_source import Row, RowSource
from fastbatch.table.sources import is_stored, numbered_rows
from fastbatch.training.ranks import from_every_rank

# A row without tokens or text may hold an image or a video, which reading decodes.
_ROWS_OF_TEXT, _OTHER_ROWS = 256, 32


def sampled_contents(source: RowSource) -> Contents:
    """A column that differs from read to read, as under a random transform, shows nothing and is left out."""
    if not len(source):
        return {}

    def read(rows: int) -> list[Row]:
        numbers = np.linspace(0, len(source) - 1, min(rows, len(source))).round().astype(np.int64)
        with fixed_random_state():
            return [row for _, row in numbered_rows(source, numbers)]

    rows = _ROWS_OF_TEXT if _is_text(read(1)[0]) else _OTHER_ROWS
    contents = contents_of(read(rows))
    unsteady = [] if is_stored(source) else changed_columns(contents, contents_of(read(rows)))
    return {name: digest for name, digest in contents.items() if name not in unsteady}


def require_same_rows(mine: Contents, remedy: str) -> None:
    """Raises unless all ranks have these contents. Every rank must call it."""
    of_ranks = from_every_rank(mine)
    for rank, contents in enumerate(of_ranks):
        if columns := changed_columns(of_ranks[0], contents):
            raise ValueError(
                f"The rows of ranks 0 and {rank} differ in {in_words(columns)}, so rows would be lost and repeated. "
                f"{remedy}, in one order, with the same seed for whatever is random in it."
            )


def _is_text(row: Row) -> bool:
    if not isinstance(row, Mapping):
        return isinstance(row, (str, list))
    has_tokens = any(str(name).endswith("input_ids") for name in row)
    return row.keys().isdisjoint(MEDIA) and (has_tokens or all(isinstance(value, (str, int)) for value in row.values()))
