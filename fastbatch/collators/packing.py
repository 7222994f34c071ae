"""Laying rows end to end. What keeps them apart in a given model is in `fastbatch.models.packing.collator`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.buffers import as_array
from fastbatch._core.cells import Cells, cells_of, place
from fastbatch._core.fill import POSITIONS
from fastbatch.collators.arrays import Arrays, rows_of
from fastbatch.collators.batch import Batch, Draft
from fastbatch.collators.documents import MARKS, inner_starts, listed_in
from fastbatch.collators.labelling import ignore_unlearnt, labels_in, next_tokens, required_inputs, token_mask
from fastbatch.collators.masking import Masker
from fastbatch.collators.padder import Padder
from fastbatch.collators.rule import Rule
from fastbatch.table.parts import real_tokens
from fastbatch.table.row_source import Columns

_NONE = np.zeros(0, np.int64)
# These describe a whole line, or their models work out positions, or pair images with text, line by line.
_NOT_PACKED = {"use_cache", "max_length_q", "max_length_k", "image_grid_thw", "video_grid_thw", "cross_attention_mask"}


@dataclass(frozen=True)
class Head:
    """What a model's output layer asks of a packed batch."""

    first_position: int = 0
    # A shifted label is predicted from the token before it, which for a row's first is another row's.
    shifts_labels: bool = True
    takes_row_labels: bool = True
    reads_bounds_from_positions: bool = True


class Layout(NamedTuple):
    """Row i has `lengths[i]` tokens in a slot of `slots[i]`. The slots fill `packs` lines of `width`."""

    lengths: Int64s
    slots: Int64s
    packs: int
    width: int

    @property
    def starts(self) -> Int64s:
        return np.subtract(np.add.accumulate(self.slots), self.slots)

    def cut_at(self, starts: Int64s) -> "Layout":
        """Makes each of a row's documents a row of its own. The last gets the row's padding."""
        ends = self.lengths.cumsum()
        rows = ends.searchsorted(starts, side="right")
        lengths = np.diff(np.insert(ends, rows, starts), prepend=0)
        return Layout(lengths, lengths + np.insert(self.slots - self.lengths, rows, 0), self.packs, self.width)

    def segments(self) -> Int64s:
        """The lengths of the rows and of the runs of padding, in order."""
        if self.slots is self.lengths:
            return self.lengths
        both = self.lengths.repeat(2)
        both[1::2] = self.slots - self.lengths
        return both.compress(both)

    def owners(self) -> Int64s:
        """For each place of the lines, the number of its segment."""
        segments = self.segments()
        return np.arange(len(segments)).repeat(segments).reshape(self.packs, self.width)


class _TokenColumns(NamedTuple):
    """`starts` has the tokens that begin a further document inside a row."""

    tokens: dict[str, Cells]
    arrays: dict[str, Arrays]
    starts: Int64s


@dataclass(frozen=True)
class Packer:
    """See `PackingCollator`. What has no value for each token is padded by row."""

    padder: Padder
    masker: Masker | None
    head: Head

    def pack(self, columns: Columns, draft: Draft, lay_out: Callable[[Cells], Layout]) -> tuple[Batch, Layout]:
        taken = self._token_columns(columns, draft)
        return self._packed(columns, draft, taken, lay_out(taken.tokens["input_ids"]))

    def by_row(self, columns: Columns, draft: Draft) -> tuple[Batch, Layout | None]:
        """One row to a line. It is padded as usual, unless it has documents, which only packing keeps apart."""
        settings, taken = self.padder.settings, self._token_columns(columns, draft)
        if len(taken.starts):
            lengths = taken.tokens["input_ids"].lengths()
            width = settings.cost.width(int(lengths.max()))
            layout = Layout(lengths, np.full_like(lengths, width), len(lengths), width)
            batch, layout = self._packed(columns, draft, taken, layout)
            batch.row_lengths = lengths
            return batch, layout
        columns = {**taken.tokens, **{name: column.arrays for name, column in taken.arrays.items()}, **columns}
        if self.head.shifts_labels and self.masker is None and "labels" in taken.tokens:
            next_tokens(settings, columns, draft)
        return self.padder.pad(columns, draft), None

    def _packed(self, columns: Columns, draft: Draft, taken: _TokenColumns, layout: Layout) -> tuple[Batch, Layout]:
        (tokens, arrays, starts), settings, rows = taken, self.padder.settings, draft.rows
        inputs = tokens["input_ids"]
        for name, column in arrays.items():
            draft.apart[name] = partial(
                column.joined, self._rule(name).pad or 0, slots=layout.slots, lines=layout.packs
            )
        if len(starts):
            layout = layout.cut_at(starts)
            tokens = {name: cells_of(of.flat(of.dtype), layout.lengths, name, None) for name, of in tokens.items()}
        draft.slots, draft.first_position = layout.slots, self.head.first_position
        if "position_ids" not in tokens:
            field = "position_ids", tokens["input_ids"], layout.width, draft.first_position, POSITIONS, False
            draft.fields.append(field)
        for name, cells in tokens.items():
            pad = draft.first_position if name == "position_ids" else self._rule(name).pad
            draft.add(name, cells, layout.width, pad)
        batch = draft.filled(settings.as_torch)
        if "position_ids" in tokens and self.head.reads_bounds_from_positions:
            _require_restarts(as_array(batch["position_ids"]), layout, inputs)
        if columns:
            batch = Batch(self.padder.pad_by_row(columns, Draft(rows)) | batch)
        if self.head.shifts_labels and self.masker is None and "labels" in tokens:
            firsts = layout.starts if inputs.shortest else layout.starts[layout.lengths > 0]
            as_array(batch["labels"]).put(firsts, settings.label_pad)
            ignore_unlearnt(settings, batch, draft)
        return batch, layout

    def _rule(self, name: str) -> Rule:
        return self.padder.rules_for(("input_ids", name))[-1]

    def _token_columns(self, columns: Columns, draft: Draft) -> _TokenColumns:
        """Takes out of `columns` those with an entry for each token, less the tokens that a mask leaves out."""
        if self.masker is not None:
            self.masker(columns, draft)
        inputs = columns["input_ids"] = required_inputs(columns, draft.rows)
        if len(inputs.shape) > 1:
            raise ValueError(f"{inputs.place(0)} is nested, and cannot be packed. Use Collator with BatchSampler.")
        mask = token_mask(columns, "attention_mask", inputs, draft.rows) if "attention_mask" in columns else None
        columns.pop("attention_mask", None)
        tokens, arrays, listed = {"input_ids": inputs}, {}, {}
        if len(columns) > 1:
            listed = self._take_bounds(columns, draft)
            draft.has_own_labels = labels_in(columns)
            for name in [name for name in columns if name != "input_ids"]:
                if isinstance(followers := self._rule(name).per_token(columns, draft), Arrays):
                    arrays[name] = followers
                elif followers is not None:
                    tokens[name] = followers
        for name in (*tokens, *arrays):
            del columns[name]
        if "labels" in columns and not self.head.takes_row_labels:
            raise ValueError(
                "column 'labels' has one label a row, but this model needs one a token. "
                "Remove the column, or use Collator with BatchSampler."
            )
        if "labels" not in columns and "labels" not in arrays and self.head.shifts_labels:
            tokens.setdefault("labels", inputs)
        marks = {}
        if mask is not None and not mask.is_all_ones():
            flags = mask.flat()
            kept, lengths = flags != 0, real_tokens(mask)
            marks["attention_mask"] = flags[kept]  # Some number a row's documents in it.
            tokens = {name: cells_of(of.flat(of.dtype)[kept], lengths, name, draft.rows) for name, of in tokens.items()}
            for name, of in arrays.items():
                real = [row[marks != 0] for row, marks in zip(of.arrays, rows_of(mask), strict=True)]
                arrays[name] = Arrays(real, name, draft.rows)
        marks |= {name: tokens[name].flat() for name in MARKS if name in tokens}
        starts = inner_starts(tokens["input_ids"].lengths(), listed, marks) if listed or marks else _NONE
        return _TokenColumns(tokens, arrays, starts)

    def _take_bounds(self, columns: Columns, draft: Draft) -> dict[str, Cells]:
        if not _NOT_PACKED.isdisjoint(columns):
            raise ValueError(
                f"Rows with the column {min(_NOT_PACKED.intersection(columns))!r} cannot be packed: it describes a "
                "whole line. Remove it, or use CausalLMCollator with BatchSampler."
            )
        listed = listed_in(columns, draft.rows)
        for name in listed:
            del columns[name]
        return listed


def in_one_line(multiple: int, inputs: Cells) -> Layout:
    lengths = inputs.lengths()
    total = sum(lengths.tolist())
    if not (filler := -total % multiple) and inputs.shortest:
        return Layout(lengths, lengths, 1, total)
    slots = lengths.copy()
    slots[-1] += filler
    return Layout(lengths, slots, 1, total + filler)


def in_packs(capacity: int, inputs: Cells) -> Layout:
    """Fills packs in the rows' order, which never takes more packs than the sampler planned."""
    lengths = inputs.lengths()
    if inputs.longest > capacity:
        raise ValueError(
            f"{inputs.place(int(lengths.argmax()))} has {inputs.longest:,} tokens, more than "
            f"capacity={capacity:,}. Raise capacity, or cut the rows with Table.split."
        )
    slots, packs, room = lengths.copy(), 1, capacity
    for row, length in enumerate(lengths.tolist()):
        if length > room:
            slots[row - 1] += room
            packs, room = packs + 1, capacity
        room -= length
    slots[-1] += room
    return Layout(lengths, slots, packs, capacity)


def _require_restarts(positions: Array, layout: Layout, inputs: Cells) -> None:
    """A decoder takes tokens for one row exactly where their positions count up by one."""
    runs = np.column_stack([layout.lengths, layout.slots - layout.lengths]).ravel()
    is_real = np.tile([True, False], len(layout.slots)).repeat(runs).reshape(positions.shape)
    wrong = ((np.diff(positions) == 1) != (np.diff(layout.owners()) == 0)) & is_real[:, 1:]
    if wrong.any():
        token = int(np.pad(wrong, ((0, 0), (1, 0)))[is_real].argmax())
        row = int(inputs.lengths().cumsum().searchsorted(token, side="right"))
        raise ValueError(
            f"{place('position_ids', inputs.rows, row)} has a gap, or goes on from the document before it, so the "
            "model would not see where rows end. Remove the column, and each row starts anew; or use CausalLMCollator."
        )
