"""The rules for token ids, for what has a value for each token, and for labels."""

from typing import Any

import torch

from fastbatch._core.buffers import as_array
from fastbatch._core.cells import Cells
from fastbatch._core.fill import ONES, POSITIONS, VALUES
from fastbatch._core.lists import rank_of, read_numbers, read_tokens
from fastbatch.collators.batch import INT64, Batch, Draft, wrapped
from fastbatch.collators.labelling import LABELS, labels_in
from fastbatch.collators.rule import Rule
from fastbatch.collators.settings import common_length, no_pad_token
from fastbatch.collators.values import Values
from fastbatch.table.row_source import Columns


class Tokens(Rule):
    """`input_ids`, with the mask and the positions that the rows lack."""

    turn = 0

    def settle(self) -> None:
        self.pad, self._masked = self.settings.pad_token_id, "attention_mask" in self.names
        self._adds_mask = self.settings.adds_mask and not self._masked
        self._adds_positions = self.settings.adds_positions and "position_ids" not in self.names

    def measure(self, columns: Columns, draft: Draft) -> None:
        settings, left = self.settings, draft.left
        inputs = draft.inputs = read_tokens(columns["input_ids"], "input_ids", draft.rows)
        if settings.pad_token_id is None:
            raise no_pad_token("input_ids")
        width = draft.width = settings.width(inputs, settings.cost)
        draft.fields.append(("input_ids", inputs, width, settings.pad_token_id, VALUES, left))
        if self._adds_mask:
            draft.fields.append(("attention_mask", inputs, width, 0, ONES, left))
        if self._adds_positions and self._masked:
            draft.afterwards += (self._count_positions,)
        elif self._adds_positions:
            draft.fields.append(("position_ids", inputs, width, 0, POSITIONS, left))

    def _count_positions(self, batch: Batch) -> None:
        mask = as_array(batch["attention_mask"]) != 0
        batch["position_ids"] = wrapped((mask.cumsum(-1, INT64) - 1) * mask, self.settings.as_torch)


class Aligned(Values):
    """As wide as `input_ids`, where the rows have those."""

    keeps_bools = False

    def settle(self) -> None:
        super().settle()
        self.floats_are_vectors &= "input_ids" not in self.names

    def read(self, values: list[Any], draft: Draft) -> Cells:
        return read_numbers(values, self.name, draft.rows, abs(rank_of(values)))

    def width(self, cells: Cells, draft: Draft) -> int:
        if draft.inputs is None:
            return super().width(cells, draft)
        cells.check_aligned(draft.inputs)
        return draft.width


class Labels(Values):
    """Under any of their names, padded as `label_padding` says, and a decoder's inputs that follow from them."""

    turn, keeps_bools = 4, False

    def settle(self) -> None:
        # The first of the names stands for all.
        first, *self.companions = (name for name in LABELS if name in self.names)
        self.name = "labels" if self.name == first else self.name
        super().settle()
        of_speech = "input_ids" not in self.names and ("input_values" in self.names or "input_features" in self.names)
        self._cost = self.settings.cost if self.settings.max_length and not of_speech else self.settings.cost.unfixed
        self._shifts = self.settings.model is not None and "decoder_input_ids" not in self.names

    def measure(self, columns: Columns, draft: Draft) -> None:
        if labels_in(columns):
            super().measure(columns, draft)
            if self._shifts:
                draft.afterwards = self._add_decoder_inputs, *draft.afterwards

    def width(self, cells: Cells, draft: Draft) -> int:
        if cells.scalar:
            return 1
        if self.settings.label_padding == "none" or (self.settings.label_padding == "auto" and cells.floating):
            return common_length(cells, 'If labels are sequences, pass label_padding="longest" or "inputs"')
        if self.settings.label_padding != "inputs":
            return self.settings.width(cells, self._cost)
        if draft.inputs is None:
            raise ValueError('label_padding="inputs" needs an input_ids column.')
        cells.check_aligned(draft.inputs)
        return draft.width

    def _add_decoder_inputs(self, batch: Batch) -> None:
        if getattr(batch["labels"], "ndim", 0) == 2:
            shifted = self.settings.model.prepare_decoder_input_ids_from_labels(labels=torch.as_tensor(batch["labels"]))
            batch["decoder_input_ids"] = shifted if self.settings.as_torch else shifted.numpy()
