"""Laying rows end to end. What keeps them apart in a given model is in `fastbatch.models.packing`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fastbatch._core.arguments import Int64s, optional_number, round_up
from fastbatch._core.buffers import MAX_LENGTH, as_array
from fastbatch._core.cells import Cells, cells_of
from fastbatch._core.fill import POSITIONS, VALUES
from fastbatch._core.lists import rank_of, read_sequences
from fastbatch._core.packs import MAX_CAPACITY
from fastbatch.collators.batch import Batch, Field, filled, wrapped, write_fields
from fastbatch.collators.language import MaskedLMCollator, required_inputs, token_flags
from fastbatch.collators.padding import ALIGNED, Collator
from fastbatch.collators.reading import check_aligned, rename_labels
from fastbatch.table.rows import columns_of


@dataclass(frozen=True)
class Head:
    """What a model's output layer asks of a packed batch."""

    first_position: int = 0
    # A shifted label is predicted from the token before it, which for a row's first is another row's.
    shifts_labels: bool = True
    takes_row_labels: bool = True


@dataclass(frozen=True)
class Layout:
    """Row i has `lengths[i]` tokens in a slot of `slots[i]`. The slots fill `packs` lines of `width`."""

    lengths: Int64s
    slots: Int64s
    packs: int
    width: int

    @property
    def starts(self) -> Int64s:
        starts: Int64s = self.slots.cumsum() - self.slots
        return starts

    def segments(self) -> Int64s:
        """The lengths of the rows and of the runs of padding, in order."""
        both = self.lengths.repeat(2)
        both[1::2] = self.slots - self.lengths
        return both.compress(both)


class Packer:
    """See `PackingCollator`."""

    def __init__(
        self,
        tokenizer: Any,
        head: Head,
        capacity: int | None,
        masking: MaskedLMCollator | None,
        *,
        pad_token_id: int | None = None,
        pad_values: Mapping[str, float] | None = None,
        pad_to_multiple_of: int | None = None,
        label_pad_token_id: int = -100,
        return_tensors: Literal["pt", "np"] = "pt",
    ) -> None:
        if masking is not None and not isinstance(masking, MaskedLMCollator):
            raise TypeError(f"masking must be a fastbatch.MaskedLMCollator, not {type(masking).__name__}.")
        self.tokenizer = tokenizer
        self.capacity = optional_number("capacity", capacity, most=MAX_CAPACITY)
        self._head, self._masking = head, masking
        self._padder = Collator(
            tokenizer,
            # Padding is never attended to, so without any pad token 0 does as well.
            pad_token_id=0
            if pad_token_id is None and getattr(tokenizer, "pad_token_id", None) is None
            else pad_token_id,
            padding_side="right",
            pad_values=pad_values,
            label_padding="inputs",
            pad_to_multiple_of=pad_to_multiple_of,
            label_pad_token_id=label_pad_token_id,
            return_tensors=return_tensors,
        )
        if self.capacity is not None and self.capacity % self._padder._multiple:
            raise ValueError(
                f"capacity={capacity} is no multiple of pad_to_multiple_of={pad_to_multiple_of}. Change one."
            )

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        return self._pack(rows)[0]

    def _isolate(self, batch: Batch, layout: Layout) -> None:
        """Adds what keeps rows from attending to each other: here, the bounds that flash attention takes."""
        segments = layout.segments()
        if layout.packs * layout.width > MAX_LENGTH:
            raise ValueError(f"cu_seq_lens holds at most {MAX_LENGTH:,} tokens. Use smaller batches.")
        bounds = np.zeros(len(segments) + 1, np.int32)
        bounds[1:] = segments.cumsum()
        batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = wrapped(bounds, self._padder._as_torch)
        batch["max_length_q"] = batch["max_length_k"] = max(segments.tolist(), default=0)

    def _unpacked(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        """The same rows and labels, padded one to a line, where predictions must stay one to a row."""
        columns, numbers = columns_of(rows)
        tokens = self._token_columns(columns, numbers)
        return self._padder._pad(tokens | columns, numbers)

    def _pack(self, rows: Sequence[Mapping[str, Any]]) -> tuple[Batch, Layout | None]:
        columns, numbers = columns_of(rows)
        if not columns:
            return Batch(), None
        padder = self._padder
        tokens = self._token_columns(columns, numbers)
        inputs = tokens["input_ids"]
        layout = self._lay_out(inputs)
        batch = padder._pad(columns, numbers) if columns else Batch()
        fields: list[Field] = [("position_ids", inputs, layout.width, self._head.first_position, POSITIONS, False)]
        for name, cells in tokens.items():
            pad = padder._pad_value(name)
            if cells.floating and cells.longest:
                shape = layout.packs, layout.width
                batch[name] = filled(
                    cells, shape, layout.width, pad, cells.dtype, False, padder._as_torch, layout.slots
                )
            else:
                fields.append((name, cells, layout.width, int(pad), VALUES, False))
        write_fields(batch, fields, padder._as_torch, layout.slots, self._head.first_position)
        if self._head.shifts_labels and self._masking is None and "labels" in tokens:
            starts = layout.starts if inputs.shortest else layout.starts[layout.lengths > 0]
            as_array(batch["labels"]).put(starts, padder._label_pad)
        self._isolate(batch, layout)
        return batch, layout

    def _token_columns(self, columns: dict[str, Any], rows: Int64s | None) -> dict[str, Cells]:
        """Takes out of `columns` those with a value for each token, less the tokens that a mask leaves out."""
        if self._masking is not None:
            self._masking._mask(columns, rows)
        inputs = required_inputs(columns, rows)
        if len(inputs.shape) > 1:
            raise ValueError(f"{inputs.place(0)} is nested, and cannot be packed. Use Collator with BatchSampler.")
        kept = token_flags(columns, "attention_mask", inputs, rows) if "attention_mask" in columns else None
        for replaced in ("input_ids", "attention_mask", "position_ids"):
            columns.pop(replaced, None)
        tokens = {"input_ids": inputs}
        if columns:
            rename_labels(columns)
            tokens |= self._aligned_columns(columns, inputs, rows)
        if "labels" in columns and not self._head.takes_row_labels:
            raise ValueError(
                "column 'labels' has one label a row, but this model needs one a token. "
                "Remove the column, or use Collator with BatchSampler."
            )
        if "labels" not in columns and self._head.shifts_labels:
            tokens.setdefault("labels", inputs)
        if kept is None or kept.all():
            return tokens
        lengths = np.diff(np.append(0, kept.cumsum())[np.append(0, inputs.lengths().cumsum())])
        return {name: cells_of(cells.flat(cells.dtype)[kept], lengths, name, rows) for name, cells in tokens.items()}

    def _aligned_columns(self, columns: dict[str, Any], inputs: Cells, rows: Int64s | None) -> dict[str, Cells]:
        """By name and type, never by one batch's shapes: integer sequences, and floats that have a pad value."""
        aligned = {}
        for name, values in list(columns.items()):
            if not isinstance(values, Cells) and rank_of(values) == 1:
                values = read_sequences(values, name, rows)
            if not isinstance(values, Cells) or values.scalar:
                continue
            if not values.floating or name in ALIGNED or name in self._padder._pad_values:
                check_aligned(values, inputs)
                aligned[name] = values
                del columns[name]
        return aligned

    def _lay_out(self, inputs: Cells) -> Layout:
        """Fills packs in the rows' order, which never takes more packs than the sampler planned."""
        lengths = inputs.lengths()
        slots = lengths.copy()
        if self.capacity is None:
            total = sum(lengths.tolist())
            width = round_up(total, self._padder._multiple)
            slots[-1] += width - total
            return Layout(lengths, slots, 1, width)
        if inputs.longest > self.capacity:
            raise ValueError(
                f"{inputs.place(int(lengths.argmax()))} has {inputs.longest:,} tokens, more than "
                f"capacity={self.capacity:,}. Raise capacity, or cut the rows with Table.split."
            )
        packs, room = 1, self.capacity
        for row, length in enumerate(lengths.tolist()):
            if length > room:
                slots[row - 1] += room
                packs, room = packs + 1, self.capacity
            room -= length
        slots[-1] += room
        return Layout(lengths, slots, packs, self.capacity)
