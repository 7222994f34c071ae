"""The rules for token ids, for what has a value for each token, and for labels."""

from functools import partial
from typing import Any, cast

import numpy as np
import torch

from fastbatch._core.buffers import as_array
from fastbatch._core.cells import Cells, cells_of
from fastbatch._core.fill import ONES, POSITIONS, VALUES
from fastbatch._core.lists import rank_of, read_numbers, read_scalars, read_tokens
from fastbatch.collators.arrays import Arrays, rows_of
from fastbatch.collators.batch import INT64, Batch, Draft, wrapped
from fastbatch.collators.following import Following, Guide, guides_in, length_along
from fastbatch.collators.labelling import LABELS, LOSS_MASKS, labels_in
from fastbatch.collators.rule import Rule
from fastbatch.collators.settings import common_length, no_pad_token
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
        if not inputs.shortest and len(inputs.shape) > 1:
            settings.check_choices(inputs, columns["input_ids"])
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


class Aligned(Rule):
    """Makes a column as wide as `input_ids`, where the rows have those."""

    turn, keeps_bools = 3, False

    def settle(self) -> None:
        super().settle()
        self.floats_are_vectors &= "input_ids" not in self.names
        self.declared = True if "input_ids" in self.names else None

    def read(self, values: list[Any], draft: Draft) -> Cells | None:
        rank = abs(rank_of(values))
        if rank > 1 and self.follows_tokens(values, rank, draft):
            return None
        return read_numbers(values, self.name, draft.rows, rank)

    def measure(self, columns: Columns, draft: Draft) -> None:
        values = columns[self.name]
        cells = values if type(values) is Cells else self.read(cast(list[Any], values), draft)
        if cells is None:
            return
        if draft.inputs is None:
            draft.add(self.name, cells, 1 if cells.scalar else self.width(cells, draft), self.pad)
            return
        cells.check_aligned(draft.inputs)
        draft.add(self.name, cells, draft.width, self.pad)


class Positions(Aligned):
    """Qwen2-VL's have several for each token: (3, tokens) in a row, and (3, rows, tokens) in a batch."""

    def follows_tokens(self, values: list[Any], rank: int, draft: Draft) -> bool:
        if draft.inputs is None or len(draft.inputs.shape) > 1:
            return False
        arrays = Arrays(
            [as_array(value).reshape(-1, length_along(value, rank - 1)) for value in values], self.name, draft.rows
        )
        cells_of(None, arrays.lengths(1), self.name, draft.rows).check_aligned(draft.inputs)
        padded = as_array(arrays.padded([arrays.largest[0], draft.width], self.pad or 0, False, [1] * draft.left))
        draft.apart[self.name] = partial(wrapped, np.ascontiguousarray(padded.swapaxes(0, 1), INT64))
        return True


class Marks(Rule):
    """What a row says of each of its tokens, such as whether it is learnt."""

    def settle(self) -> None:
        # Beside a decoder's labels or a vector of classes, a loss mask may be of those.
        self.declared = self.settings.is_causal or self.name not in LOSS_MASKS or None
        super().settle()


class Boxes(Rule):
    """A box for each token, as LayoutLM takes them, or else any other boxes."""

    def settle(self) -> None:
        super().settle()
        self._box = None if self.name in self.settings.pads else self.settings.pad_box
        self.presumed = True

    def follows_tokens(self, values: list[Any], rank: int, draft: Draft) -> bool:
        follows = super().follows_tokens(values, rank, draft)
        if follows and self._box is not None and any(self._box):
            lengths = np.array([len(value) for value in values])[:, None]
            is_padding = (np.arange(draft.width) >= lengths)[:, :: -1 if draft.left else 1]
            draft.afterwards += (lambda batch: as_array(batch[self.name]).__setitem__(is_padding, self._box),)
        return follows


class Labels(Rule):
    """Under any of their names, padded as `label_padding` says, and a decoder's inputs that follow from them."""

    turn, keeps_bools, presumed = 4, False, False

    def settle(self) -> None:
        # The first of the names stands for all.
        self._given_as, *self.companions = (name for name in LABELS if name in self.names)
        self.name = "labels" if self.name == self._given_as else self.name
        settings, known = self.settings, self.settings.conventions
        self.declared = True if settings.label_padding == "inputs" else None
        super().settle()
        self.declared = False if settings.label_padding == "none" else self.declared
        of_speech = "input_ids" not in self.names and ("input_values" in self.names or "input_features" in self.names)
        self._cost = settings.cost if settings.max_length and not of_speech else settings.cost.unfixed
        self._start = known.decoder_start if of_speech and "decoder_input_ids" not in self.names else None
        can_shift = settings.model is not None or (settings.has_model and self._start is not None)
        self._beside: dict[str, Following] = {}
        self._shifts = can_shift and "decoder_input_ids" not in self.names

    def measure(self, columns: Columns, draft: Draft) -> None:
        given = columns[self._given_as]
        if not self.companions and (given.scalar if isinstance(given, Cells) else type(given[0]) is int):
            cells = given if isinstance(given, Cells) else read_scalars(given, "labels", draft.rows)
            draft.add("labels", cells, 1, 0)  # A class for each row.
        elif labels_in(columns):
            if self._start is not None:
                self._drop_start(columns, draft)
            super().measure(columns, draft)
            if self._shifts:
                draft.afterwards = self._add_decoder_inputs, *draft.afterwards

    def _drop_start(self, columns: Columns, draft: Draft) -> None:
        """The decoder is given that token before its labels, and would have it twice. Its entries elsewhere go too."""
        draft.left, sequences = False, {}
        for name, column in columns.items():
            is_flat = not column.scalar if isinstance(column, Cells) else rank_of(column) == 1
            if is_flat and name not in ("input_values", "attention_mask"):
                sequences[name] = column if isinstance(column, Cells) else read_numbers(column, name, draft.rows, 1)
        if (labels := sequences.pop("labels", None)) is None:
            return
        starts = np.array([len(row) > 1 and row[0] == self._start for row in rows_of(labels)], np.int64)
        for name, cells in sequences.items() if starts.any() else ():
            declared = self.settings.per_token.get(name, name.startswith("decoder_") or None)
            following = self._beside.setdefault(name, Following(name, 0, declared))
            if following.guide(cells.lengths, {"labels": Guide(labels, None)}, draft):
                columns[name] = cells.window(starts, cells.longest)
        columns["labels"] = labels.window(starts, labels.longest)

    def read(self, values: list[Any], draft: Draft) -> Cells | None:
        cells = super().read(values, draft)
        if cells is None or len(cells.shape) == 1 or not cells.floating or self.settings.label_padding != "auto":
            return cells
        draft.add(self.name, cells, cells.longest, self.pad)  # Frames of a spectrogram.
        draft.afterwards += (self._fill_last_step,)
        return None

    def _fill_last_step(self, batch: Batch) -> None:
        """SpeechT5's decoder makes several frames in a step, and its outputs must be as many as the labels."""
        frames, step = batch["labels"].shape[1], self.settings.conventions.frames_a_step or 1
        for name, pad in ("labels", self.pad), ("decoder_attention_mask", 0):
            if frames % step and getattr(batch.get(name), "shape", (0, 0))[1] == frames:
                given = as_array(batch[name])
                widths = [(0, -frames % step if axis == 1 else 0) for axis in range(given.ndim)]
                batch[name] = wrapped(np.pad(given, widths, constant_values=pad or 0), self.settings.as_torch)

    def width(self, cells: Cells, draft: Draft) -> int:
        how = self.settings.label_padding
        if how == "inputs":
            if draft.inputs is None:
                raise ValueError('label_padding="inputs" needs an input_ids column.')
            cells.check_aligned(draft.inputs)
            return draft.width
        may_follow = how == "auto" and (cells.floating or self.declared)
        if may_follow and (guide := self.following(0).guide(cells.lengths, guides_in(draft), draft)):
            return guide.width or 0
        if self.declared is False or (how == "auto" and cells.floating):
            return common_length(cells, 'If labels are sequences, pass label_padding="longest" or "inputs"')
        return self.settings.width(cells, self._cost)

    def _add_decoder_inputs(self, batch: Batch) -> None:
        if getattr(batch["labels"], "ndim", 0) != 2:
            return
        labels, model = torch.as_tensor(batch["labels"]), self.settings.model
        if model is not None:
            shifted = model.prepare_decoder_input_ids_from_labels(labels=labels)
        else:
            shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=self._start)
            shifted[shifted == self.pad] = self.settings.conventions.decoder_pad or 0
        batch["decoder_input_ids"] = shifted if self.settings.as_torch else shifted.numpy()
