"""The rule for a column whose name says nothing of its shape."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fastbatch._core.arguments import Int64s
from fastbatch._core.cells import Cells
from fastbatch._core.lists import rank_of, read_numbers, read_sequences, transpose
from fastbatch.collators.arrays import Arrays
from fastbatch.collators.batch import Draft
from fastbatch.collators.rule import Rule
from fastbatch.table.source import Columns


class Values(Rule):
    """Numbers and lists of them are padded to their own longest, arrays on every axis, and dicts as batches."""

    keeps_bools = True

    @staticmethod
    def claims(name: str) -> bool:
        return True

    def settle(self) -> None:
        settings, name = self.settings, str(self.name)
        pads = {
            "input_ids": settings.pad_token_id,
            "labels": settings.label_pad,
            "token_type_ids": settings.pad_type_id,
        }
        usual = next((pad for end, pad in pads.items() if name.endswith(end)), int(name == "special_tokens_mask"))
        self.pad = settings.pads.get(self.name, usual)
        self.of_tokens = name.endswith(("labels", "input_ids", "attention_mask"))
        # Floats are taken for vectors, whose size must not be rounded or packed, unless they have a pad value.
        self.floats_are_vectors = self.name not in settings.pads

    def measure(self, columns: Columns, draft: Draft) -> None:
        values = columns[self.name]
        cells = values if isinstance(values, Cells) else self.read(values, draft)
        if cells is not None:
            draft.add(self.name, cells, self.width(cells, draft), self.pad, self.keeps_bools)

    def read(self, values: list[Any], draft: Draft) -> Cells | None:
        """None once the column is in the draft in another way."""
        name, rank = self.name, rank_of(values)
        if rank > 1 and not self.of_tokens and not isinstance(values[0], (list, tuple)):
            arrays = Arrays(values, name, draft.rows)
            draft.apart[name] = partial(arrays.padded, arrays.largest, self.settings.pads.get(name, 0))
        elif rank >= 0:
            return read_numbers(values, name, draft.rows, rank)
        elif values and all(isinstance(value, Mapping) for value in values):
            try:
                inner = transpose(values, draft.rows)
            except ValueError as error:
                raise ValueError(f"inside column {name!r}: {error}") from None
            draft.apart[name] = lambda _: self.padder.pad(inner, Draft(draft.rows, draft.left))
        else:
            draft.apart[name] = lambda _: values
        return None

    def width(self, cells: Cells, draft: Draft) -> int:
        if cells.scalar or (cells.floating and self.floats_are_vectors):
            return cells.longest
        cost = self.settings.cost
        return self.settings.width(cells, cost if cells.longest <= cost.fixed else cost.unfixed)

    def per_token(self, columns: Columns, rows: Int64s | None) -> Cells | None:
        """By name and type, never by one batch's shapes."""
        values = columns[self.name]
        cells = (
            values if isinstance(values, Cells) else rank_of(values) == 1 and read_sequences(values, self.name, rows)
        )
        return cells if cells and not cells.scalar and not (cells.floating and self.floats_are_vectors) else None
