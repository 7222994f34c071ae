"""Laying rows end to end. What keeps them apart in a given model is in `fastbatch.models.packing`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastbatch._core.arguments import Int64s
from fastbatch._core.buffers import as_array
from fastbatch._core.cells import Cells, cells_of
from fastbatch._core.fill import POSITIONS
from fastbatch.collators.batch import Batch, Draft
from fastbatch.collators.labelling import Masker, labels_in, required_inputs, token_mask
from fastbatch.collators.padder import Padder
from fastbatch.collators.rule import Rule
from fastbatch.table.parts import real_tokens
from fastbatch.table.row_source import Columns, Row
from fastbatch.table.sources import columns_of


@dataclass(frozen=True)
class Head:
    """What a model's output layer asks of a packed batch."""

    first_position: int = 0
    # A shifted label is predicted from the token before it, which for a row's first is another row's.
    shifts_labels: bool = True
    takes_row_labels: bool = True


class Layout(NamedTuple):
    """Row i has `lengths[i]` tokens in a slot of `slots[i]`. The slots fill `packs` lines of `width`."""

    lengths: Int64s
    slots: Int64s
    packs: int
    width: int

    @property
    def starts(self) -> Int64s:
        return np.subtract(np.add.accumulate(self.slots), self.slots)

    def segments(self) -> Int64s:
        """The lengths of the rows and of the runs of padding, in order."""
        both = self.lengths.repeat(2)
        both[1::2] = self.slots - self.lengths
        return both.compress(both)


@dataclass(frozen=True)
class Packer:
    """See `PackingCollator`. What has no value for each token is padded by row."""

    padder: Padder
    masker: Masker | None
    head: Head

    def pack(self, columns: Columns, rows: Int64s | None, capacity: int | None) -> tuple[Batch, Layout]:
        settings, draft = self.padder.settings, Draft(rows)
        tokens = self._token_columns(columns, draft)
        inputs = tokens["input_ids"]
        layout = self._lay_out(inputs, capacity)
        draft.slots, draft.first_position = layout.slots, self.head.first_position
        draft.fields.append(("position_ids", inputs, layout.width, draft.first_position, POSITIONS, False))
        for name, cells in tokens.items():
            draft.add(name, cells, layout.width, self._rule(name).pad)
        batch = draft.filled(settings.as_torch)
        if self.head.shifts_labels and self.masker is None and "labels" in tokens:
            starts = layout.starts if inputs.shortest else layout.starts[layout.lengths > 0]
            as_array(batch["labels"]).put(starts, settings.label_pad)
        return Batch(self.padder.pad(columns, Draft(rows)) | batch) if columns else batch, layout

    def unpacked(self, rows: Sequence[Row]) -> Batch:
        """The same rows and labels, padded one to a line, where predictions must stay one to a row."""
        columns, numbers = columns_of(rows)
        return self.padder.pad({**self._token_columns(columns, Draft(numbers)), **columns}, Draft(numbers))

    def _rule(self, name: str) -> Rule:
        return self.padder.rules_for(("input_ids", name))[-1]

    def _token_columns(self, columns: Columns, draft: Draft) -> dict[str, Cells]:
        """Takes out of `columns` those with a value for each token, less the tokens that a mask leaves out."""
        if self.masker is not None:
            self.masker(columns, draft)
        inputs = required_inputs(columns, draft.rows)
        if len(inputs.shape) > 1:
            raise ValueError(f"{inputs.place(0)} is nested, and cannot be packed. Use Collator with BatchSampler.")
        mask = token_mask(columns, "attention_mask", inputs, draft.rows) if "attention_mask" in columns else None
        for replaced in ("input_ids", "attention_mask", "position_ids"):
            columns.pop(replaced, None)
        labels_in(columns)
        tokens = {"input_ids": inputs}
        for name in list(columns):
            if (cells := self._rule(name).per_token(columns, draft.rows)) is not None:
                cells.check_aligned(inputs)
                tokens[name] = cells
                del columns[name]
        if "labels" in columns and not self.head.takes_row_labels:
            raise ValueError(
                "column 'labels' has one label a row, but this model needs one a token. "
                "Remove the column, or use Collator with BatchSampler."
            )
        if "labels" not in columns and self.head.shifts_labels:
            tokens.setdefault("labels", inputs)
        if mask is None or (kept := mask.flat() != 0).all():
            return tokens
        lengths = real_tokens(mask)
        return {name: cells_of(of.flat(of.dtype)[kept], lengths, name, draft.rows) for name, of in tokens.items()}

    def _lay_out(self, inputs: Cells, capacity: int | None) -> Layout:
        """Fills packs in the rows' order, which never takes more packs than the sampler planned."""
        lengths = inputs.lengths()
        slots = lengths.copy()
        if capacity is None:
            total = sum(lengths.tolist())
            width = self.padder.settings.cost.width(total)
            slots[-1] += width - total
            return Layout(lengths, slots, 1, width)
        if inputs.longest > capacity:
            raise ValueError(
                f"{inputs.place(int(lengths.argmax()))} has {inputs.longest:,} tokens, more than "
                f"capacity={capacity:,}. Raise capacity, or cut the rows with Table.split."
            )
        packs, room = 1, capacity
        for row, length in enumerate(lengths.tolist()):
            if length > room:
                slots[row - 1] += room
                packs, room = packs + 1, capacity
            room -= length
        slots[-1] += room
        return Layout(lengths, slots, packs, capacity)
