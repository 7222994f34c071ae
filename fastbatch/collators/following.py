"""Telling whether a column has an entry for each token, once for all batches."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fastbatch._core.arguments import Int64s
from fastbatch._core.cells import Cells, place
from fastbatch._core.fill import VALUES
from fastbatch.collators.batch import Draft
from fastbatch.table.columns import is_sequence
from fastbatch.table.parts import sampled_rows
from fastbatch.table.row_source import Row, RowSource

_CONVINCING_ROWS = 8


class Guide(NamedTuple):
    """A column of tokens, and the width that it gets: None if it is packed."""

    cells: Cells
    width: int | None


def guides_in(draft: Draft) -> dict[str, Guide]:
    """Lists the columns of tokens that are measured so far, with `input_ids` first."""
    return {
        name: Guide(cells, width)
        for name, cells, width, _, content, _ in (*(draft.outer_fields if draft.inputs is None else ()), *draft.fields)
        if content == VALUES and not cells.scalar and str(name).endswith(("input_ids", "labels"))
    }


def _shown(lengths: Int64s, tokens: Int64s) -> bool | None:
    """Whether the lengths are the tokens', but for a few bad rows. None if all are equal, as a vector's could be."""
    if len(lengths) != len(tokens):
        return False
    matching = tokens[lengths == tokens]
    if 2 * len(matching) > len(tokens) and matching.min() < matching.max():
        return True
    return None if len(matching) == len(tokens) else False


class Following:
    """Finds the tokens that an axis follows. `declared` is what its name or the user says; `presumed` is for doubt."""

    def __init__(self, name: str, axis: int, declared: bool | None, presumed: bool | None = None) -> None:
        self._name, self._axis, self._declared, self._presumed = name, axis, declared, presumed
        self._is_settled, self._was_presumed = declared is False, False
        self._leader: str | None = None
        # A few rows may match by chance. That can be taken back while it has made no difference.
        self._is_a_guess, self._rows_seen = True, 0

    @property
    def is_open(self) -> bool:
        return not self._is_settled and not self._was_presumed

    def guide(self, lengths: Callable[[], Int64s], guides: Mapping[str, Guide], draft: Draft) -> Guide | None:
        """The tokens that it follows, if any. A row that does not fit them is refused."""
        if not guides or (self._is_settled and self._leader is None):
            return None
        counts = lengths()
        if self._leader and self._is_a_guess and not np.array_equal(counts, guides[self._leader].cells.lengths()):
            self._leader, self._is_settled = None, False
        leader = self._leader or self._leader_among(guides, counts, draft)
        if leader is None:
            return None
        tokens, self._rows_seen = guides[leader].cells.lengths(), self._rows_seen + len(counts)
        self._is_a_guess &= self._rows_seen < _CONVINCING_ROWS and guides[leader].width == guides[leader].cells.longest
        if not np.array_equal(counts, tokens):
            line = int(np.argmax(counts != tokens)) if len(counts) == len(tokens) else 0
            row = place(self._name, draft.rows, line * guides[leader].cells.shape[0] // len(tokens))
            raise ValueError(
                f"{row} is not as long as {leader!r} there ({tokens[line]:,}). "
                f"Give it one value for each token, or pass per_token={{{self._name!r}: False}}."
            )
        return guides[leader]

    def _leader_among(self, guides: Mapping[str, Guide], lengths: Int64s, draft: Draft) -> str | None:
        shown = {name: _shown(lengths, guide.cells.lengths()) for name, guide in guides.items()}
        if True not in shown.values() and not self._was_presumed and (doubtful := _in_doubt(shown)):
            if len(doubtful) == 1 and self._declared:
                return doubtful[0]
            if all(guides[name].width == guides[name].cells.longest for name in doubtful):
                return None  # Both layouts are the same here.
        if (source := getattr(draft.given, "source", None)) is not None and (
            len(lengths) < _CONVINCING_ROWS or None in shown.values()
        ):
            asked = {name: self._shown_by(source, name) for name, verdict in shown.items() if verdict is not False}
            shown |= {name: verdict for name, verdict in asked.items() if verdict is not None}
        leader = next((name for name, verdict in shown.items() if verdict), None)
        if leader is None and _in_doubt(shown):
            if self._declared or self._presumed:
                return _in_doubt(shown)[0]
            if self._presumed is None:
                raise self._question("is as long as its row, and all rows so far are equally long")
            self._was_presumed = True
            return None
        if leader is not None and self._was_presumed and not self._axis:
            raise self._question("was taken for a vector while all rows were equally long, and now varies with them")
        self._is_settled, self._leader = True, leader or (next(iter(guides)) if self._declared else None)
        return self._leader

    def _shown_by(self, source: RowSource, leader: str) -> bool | None:
        own_name = "label" if self._name == "labels" and "label" in (source.names or ()) else self._name
        with suppress(LookupError, TypeError, ValueError):  # A collator around ours may have made the column.
            both = source.select({own_name, leader})
            rows = [row for _, row in sampled_rows(both)]
            if source.names is not None:
                sizes = source.sizes(leader)
                rows += both.rows(np.array([sizes.argmin(), sizes.argmax()], np.int64))
            lengths = np.array([length_along(row[own_name], self._axis) for row in rows])
            return _shown(lengths, np.array([len(row[leader]) for row in rows]))
        return None

    def _question(self, finding: str) -> ValueError:
        return ValueError(
            f"column {self._name!r} {finding}. Pass per_token={{{self._name!r}: True}} if it has an entry for each "
            "token, or False if it is a vector."
        )


def _in_doubt(shown: Mapping[str, bool | None]) -> list[str]:
    return [name for name, verdict in shown.items() if verdict is None]


def length_along(value: Row, axis: int) -> int:
    """-1 if it has no such axis."""
    if not isinstance(value, (list, tuple)):
        shape: Any = getattr(value, "shape", ())
        return int(shape[axis]) if axis < len(shape) else -1
    return length_along(next(filter(is_sequence, value), None), axis - 1) if axis else len(value)
