"""How one column is read and laid out."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastbatch._core.arguments import Int64s
from fastbatch._core.cells import Cells
from fastbatch._core.lists import rank_of, read_numbers, read_sequences, transpose
from fastbatch.collators.arrays import Arrays, regular, without_gaps
from fastbatch.collators.batch import Draft
from fastbatch.collators.following import Following, Guide, guides_in, length_along
from fastbatch.table.row_source import Columns

if TYPE_CHECKING:
    from fastbatch.collators.padder import Padder

# Tokenizers put None in these for the tokens that belong to no word or text.
_HAVE_GAPS = {"word_ids": -1, "sequence_ids": -1, "offset_mapping": 0}


class Rule:
    """Lays out a column whose name says nothing of its shape. Subclasses are for the names that do.

    What has an entry for each token follows its tokens. Other numbers and lists of them are padded to their own
    longest, arrays on every axis, and dicts as batches.
    """

    # Rules with a lower turn measure first, and those with the same one in the order of their columns.
    turn = 5
    keeps_bools = True
    # Other columns that this rule lays out, such as its mask.
    companions: Sequence[str] = ()
    # Whether it has an entry for each token: by its name, and where no batch or dataset shows it.
    declared: bool | None = None
    presumed: bool | None = None

    def __init__(self, name: str, names: tuple[str, ...], padder: "Padder") -> None:
        self.name, self.names, self.padder, self.settings = name, names, padder, padder.settings
        self.settle()

    def settle(self) -> None:
        """Works out, once for the set of columns in `names`, all that does not depend on a batch."""
        settings, name = self.settings, str(self.name)
        pads = dict(input_ids=settings.pad_token_id, labels=settings.label_pad, token_type_ids=settings.pad_type_id)
        usual = next((pad for end, pad in pads.items() if name.endswith(end)), int(name == "special_tokens_mask"))
        self.pad = settings.pads.get(self.name, _HAVE_GAPS.get(name, usual))
        self.of_tokens = name.endswith(("labels", "input_ids", "attention_mask"))
        if self.turn == Rule.turn and name.endswith(("labels", "input_ids")):
            self.turn = 3  # Others may follow it.
        self._has_gaps = name in _HAVE_GAPS or self.name in settings.pads
        is_named = name in _HAVE_GAPS or (name in settings.token_names and name != "labels")
        self.declared = settings.per_token.get(self.name, self.declared or is_named or None)
        # Floats that follow no tokens are vectors, whose size must not be rounded, unless they have a pad value.
        self.floats_are_vectors = self.name not in settings.pads
        self._axes: list[Following] = []

    def following(self, axis: int) -> Following:
        while len(self._axes) <= axis:
            said = (self.declared, self.presumed) if not self._axes else (self.declared and None, False)
            self._axes.append(Following(self.name, len(self._axes), *said))
        return self._axes[axis]

    def measure(self, columns: Columns, draft: Draft) -> None:
        """Reads the column, and adds to the draft what is to be written for it."""
        values = columns[self.name]
        cells = values if isinstance(values, Cells) else self.read(values, draft)
        if cells is not None:
            draft.add(self.name, cells, 1 if cells.scalar else self.width(cells, draft), self.pad, self.keeps_bools)

    def read(self, values: list[Any], draft: Draft) -> Cells | None:
        """Reads a list of values into cells, or puts it in the draft in another way and returns None."""
        name, rank = self.name, rank_of(values)
        if rank == 0:
            return read_numbers(values, name, draft.rows, 0)
        if rank > 1 and self.follows_tokens(values, rank, draft):
            return None
        if (
            rank > 1
            and not self.of_tokens
            and not isinstance(values[0], (list, tuple))
            and not _by_choice(values, draft)
        ):
            arrays = Arrays(values, name, draft.rows)
            draft.apart[name] = partial(arrays.padded, arrays.largest, self.pad or 0)
        elif rank > 0:
            cells = read_numbers(self._without_gaps(values) if rank == 1 else values, name, draft.rows, rank)
            if rank > 1 and str(name).endswith("input_ids"):
                self.settings.check_choices(cells, values)
            return cells
        elif values and all(isinstance(value, Mapping) for value in values):
            try:
                inner = transpose(values, draft.rows)
            except ValueError as error:
                raise ValueError(f"inside column {name!r}: {error}") from None
            nested = Draft(draft.rows, draft.left)
            nested.outer_fields = draft.fields
            draft.apart[name] = lambda _: self.padder.inside(name).pad(inner, nested)
        else:
            draft.apart[name] = lambda _: values
        return None

    def _without_gaps(self, values: list[Any]) -> list[Any]:
        if not self._has_gaps:
            return values
        if self.name in _HAVE_GAPS:
            return without_gaps(values, self.pad)
        return [[self.pad if value is None else value for value in row] if _has_none(row) else row for row in values]

    def width(self, cells: Cells, draft: Draft) -> int:
        """Chooses the sequences' width. Integers are rounded as tokens are, whether or not they follow any."""
        if self.declared or (cells.floating and self.floats_are_vectors):
            guide = self.following(0).guide(cells.lengths, guides_in(draft), draft)
            if guide is not None:
                return guide.width or 0
        if self.declared is False or (cells.floating and self.floats_are_vectors):
            return cells.longest
        cost = self.settings.cost
        return self.settings.width(cells, cost if cells.longest <= cost.fixed else cost.unfixed)

    def _token_axes(self, values: list[Any], rank: int, guides: Mapping[str, Guide], draft: Draft) -> dict[int, Guide]:
        if str(self.name).endswith("input_ids") or any(len(guide.cells.shape) > 1 for guide in guides.values()):
            return {}  # Nested ids are choices.

        def lengths(axis: int) -> Callable[[], Int64s]:
            return lambda: np.array([length_along(value, axis) for value in values], np.int64)

        by_axis = {axis: self.following(axis).guide(lengths(axis), guides, draft) for axis in range(rank)}
        return {axis: guide for axis, guide in by_axis.items() if guide is not None}

    def follows_tokens(self, values: list[Any], rank: int, draft: Draft) -> bool:
        """Puts values with several axes in the draft if they follow tokens, and says whether it did."""
        guides = guides_in(draft)
        if not (axes := self._token_axes(values, rank, guides, draft)) and not self._may_follow(values, guides):
            return False
        arrays = self._arrays(values, rank, draft)
        shape = [axes[axis].width or 0 if axis in axes else size for axis, size in enumerate(arrays.largest)]
        draft.apart[self.name] = partial(arrays.padded, shape, self.pad or 0, left=[*axes] if draft.left else [])
        return True

    def _may_follow(self, values: list[Any], guides: Mapping[str, Guide]) -> bool:
        """Rows that need no padding leave it open. Their last axis must not be rounded as that of choices is."""
        sizes = {length_along(value, 0) for value in values}
        is_open = self.following(0).is_open and not str(self.name).endswith("input_ids")
        return is_open and any(sizes == {guide.width} and len(guide.cells.shape) == 1 for guide in guides.values())

    def _arrays(self, values: list[Any], rank: int, draft: Draft) -> Arrays:
        return Arrays(regular(values, self.name, draft.rows, rank, self.pad or 0), self.name, draft.rows)

    def per_token(self, columns: Columns, draft: Draft) -> Cells | Arrays | None:
        """Reads the column if packing must lay it out with the tokens. Otherwise it is padded by row."""
        given, inputs = columns[self.name], columns["input_ids"]
        assert isinstance(inputs, Cells)
        guides, rank = {"input_ids": Guide(inputs, None)}, 1 if isinstance(given, Cells) else rank_of(given)
        if not isinstance(given, Cells) and rank > 1:
            axes = self._token_axes(given, rank, guides, draft)
            if axes.keys() - {0}:
                raise ValueError(
                    f"column {self.name!r} has its tokens on another axis than its first, and cannot be packed. "
                    "Transpose it, or use Collator with BatchSampler."
                )
            return self._arrays(given, rank, draft) if axes else None
        if rank < 1 or self.declared is False:
            return None
        cells = given if isinstance(given, Cells) else read_sequences(self._without_gaps(given), self.name, draft.rows)
        if cells.scalar:
            return None
        if cells.floating and self.floats_are_vectors:
            return cells if self.following(0).guide(cells.lengths, guides, draft) else None
        return cells if Following(self.name, 0, True).guide(cells.lengths, guides, draft) else None


def _by_choice(values: list[Any], draft: Draft) -> bool:
    """Whether the arrays have a line for each choice, with an entry for each of its tokens."""
    if draft.inputs is None or len(draft.inputs.shape) != 2:
        return False
    lengths = draft.inputs.lengths().reshape(draft.inputs.shape)
    return all(
        getattr(value, "shape", None) == (np.count_nonzero(row), row.max())
        for value, row in zip(values, lengths, strict=True)
    )


def _has_none(row: object) -> bool:
    return isinstance(row, (list, tuple)) and None in row
