"""Padding each batch to its own longest row."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch

from fastbatch._core.arguments import Int64s, one_of, optional_number, round_up, whole_number
from fastbatch._core.buffers import MAX_LENGTH, as_array
from fastbatch._core.cells import Cells
from fastbatch._core.fill import ONES, POSITIONS, VALUES
from fastbatch._core.lists import rank_of
from fastbatch.collators import media
from fastbatch.collators.batch import BOOL, INT64, Batch, Field, filled, wrapped, write_fields
from fastbatch.collators.reading import check_aligned, nested_columns, read_numbers, read_tokens, rename_labels
from fastbatch.table.rows import columns_of

# Columns with a value for each token of `input_ids`.
ALIGNED = frozenset({"attention_mask", "token_type_ids", "special_tokens_mask", "position_ids"})
_PADDINGS = {
    True: "longest",
    False: "do_not_pad",
    "longest": "longest",
    "max_length": "max_length",
    "do_not_pad": "do_not_pad",
}
_LOWEST = -(2**63)
# A tokenizer without a limit has 1e30 as its model_max_length.
_NO_MODEL_LIMIT = 10**12


class Collator:
    """Pads rows into a batch, for classification, token labels, seq2seq, multiple choice, images and audio.

    Integers become int64 and Python floats float32; arrays with several axes, images and audio keep
    their dtype. Text and other objects come through as lists. `label` becomes `labels`, and
    `label_padding` says how those are padded: "none", "longest" (seq2seq), "inputs" (token labels), or
    "auto", which pads only sequences of integers. `pad_values` maps column names to pad values.
    The other arguments mean what they do in Hugging Face's collators.

    >>> Collator(pad_token_id=0)([{"input_ids": [5]}, {"input_ids": [6, 7]}])["input_ids"].tolist()
    [[5, 0], [6, 7]]
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        pad_token_id: int | None = None,
        padding_side: Literal["left", "right"] | None = None,
        pad_values: Mapping[str, float] | None = None,
        label_padding: Literal["auto", "none", "longest", "inputs"] = "auto",
        return_position_ids: bool = False,
        padding: bool | str = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        label_pad_token_id: int = -100,
        return_tensors: Literal["pt", "np"] = "pt",
        model: Any = None,
    ) -> None:
        # Trainer saves `data_collator.tokenizer` with each checkpoint.
        self.tokenizer = tokenizer
        self.pad_to_multiple_of = optional_number("pad_to_multiple_of", pad_to_multiple_of, most=MAX_LENGTH)
        self._pad_values = dict(pad_values or {})
        for name, value in self._pad_values.items():
            if not isinstance(value, Real) or (isinstance(value, int) and not _LOWEST <= value < -_LOWEST):
                raise ValueError(f"pad_values[{name!r}] must be a number that fits 64 bits, not {value!r}.")
        if pad_token_id is None:
            pad_token_id = getattr(tokenizer, "pad_token_id", None)
        self._pad_token_id = optional_number("pad_token_id", self._pad_values.get("input_ids", pad_token_id), _LOWEST)
        if tokenizer is not None and self._pad_token_id is None:
            raise _no_pad_token("input_ids")
        self._pad_type_id = getattr(tokenizer, "pad_token_type_id", 0)
        self._adds_mask = "attention_mask" in getattr(tokenizer, "model_input_names", ["attention_mask"])
        self._side = one_of("padding_side", padding_side, None, "left", "right")
        self._label_padding = one_of("label_padding", label_padding, "auto", "none", "longest", "inputs")
        self._label_pad = whole_number("label_pad_token_id", label_pad_token_id, _LOWEST)
        self._adds_positions = return_position_ids
        self._as_torch = one_of("return_tensors", return_tensors, "pt", "np") == "pt"
        self._model = model if hasattr(model, "prepare_decoder_input_ids_from_labels") else None

        padding = _PADDINGS[one_of("padding", getattr(padding, "value", padding), *_PADDINGS)]
        self._pads = padding != "do_not_pad"
        self._multiple = (self.pad_to_multiple_of or 1) if self._pads else 1
        max_length = optional_number("max_length", max_length, most=MAX_LENGTH)
        self._fixed_width = self._fixed_label_width = 0
        if padding == "max_length":
            limit = max_length or getattr(tokenizer, "model_max_length", _NO_MODEL_LIMIT)
            if limit >= _NO_MODEL_LIMIT:
                raise ValueError('padding="max_length" needs max_length.')
            self._fixed_width = round_up(int(limit), self._multiple)
            self._fixed_label_width = self._fixed_width if max_length else 0

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        columns, numbers = columns_of(rows)
        return self._pad(columns, numbers)

    def _pad(self, columns: dict[str, Any], rows: Int64s | None) -> Batch:
        """Uses up `columns`."""
        batch = Batch()
        fields: list[Field] = []
        # Users switch a tokenizer's side between training and generation.
        left = (self._side or getattr(self.tokenizer, "padding_side", None)) == "left"
        inputs, width = None, 0
        if "input_ids" in columns:
            inputs = read_tokens(columns.pop("input_ids"), "input_ids", rows)
            if self._pad_token_id is None:
                raise _no_pad_token("input_ids")
            width = self._width(inputs, self._fixed_width)
            fields.append(("input_ids", inputs, width, self._pad_token_id, VALUES, left))
            if self._adds_mask and "attention_mask" not in columns:
                fields.append(("attention_mask", inputs, width, 0, ONES, left))
            if self._adds_positions and "position_ids" not in columns and "attention_mask" not in columns:
                fields.append(("position_ids", inputs, width, 0, POSITIONS, left))
        if not columns:
            write_fields(batch, fields, self._as_torch)
            return batch

        rename_labels(columns)
        fixed_label_width = self._fixed_label_width
        for name in media.AUDIO:
            if name in columns:
                mask = "attention_mask" if inputs is None else f"{name}_mask"
                fixed = self._fixed_width if inputs is None else 0
                fixed_label_width = 0 if inputs is None else fixed_label_width
                self._add_audio(batch, fields, media.Arrays(columns.pop(name), name, rows), mask, columns, fixed)
        if media.IMAGES in columns:
            images = media.Arrays(columns.pop(media.IMAGES), media.IMAGES, rows)
            pad = self._pad_values.get(media.IMAGES, 0)
            batch[media.IMAGES], pixel_mask = media.pad_images(images, self._multiple, pad, self._as_torch)
            if "pixel_mask" in columns:
                given = media.Arrays(columns.pop("pixel_mask"), "pixel_mask", rows)
                batch["pixel_mask"] = given.padded(list(batch[media.IMAGES].shape[-2:]), 0, self._as_torch)
            else:
                fields.append(pixel_mask)
        for name, values in columns.items():
            cells = values if type(values) is Cells else self._read(batch, name, values, rows)
            if cells is None:
                continue
            if name in ALIGNED and inputs is not None:
                check_aligned(cells, inputs)
                own_width = width
            elif cells.scalar:
                own_width = 1
            elif name == "labels":
                own_width = self._label_width(cells, inputs, width, fixed_label_width)
            else:
                own_width = self._custom_width(name, cells)
            self._add(batch, fields, name, cells, own_width, left)
        write_fields(batch, fields, self._as_torch)
        self._add_derived(batch)
        return batch

    def _read(self, batch: Batch, name: str, values: list[Any], rows: Int64s | None) -> Cells | None:
        """The column's cells, or None once it has been put in the batch in another way."""
        rank = rank_of(values)
        of_tokens = name in ALIGNED or str(name).endswith(("labels", "input_ids", "attention_mask"))
        if rank > 1 and not of_tokens and not isinstance(values[0], (list, tuple)):
            arrays = media.Arrays(values, name, rows)
            batch[name] = arrays.padded(arrays.largest, self._pad_values.get(name, 0), self._as_torch)
        elif rank >= 0 or name in ALIGNED:
            return read_numbers(values, name, rows, 1 if rank < 0 else rank)
        elif (inner := nested_columns(values, name, rows)) is not None:
            batch[name] = self._pad(inner, rows)
        else:
            batch[name] = values
        return None

    def _add(self, batch: Batch, fields: list[Field], name: str, cells: Cells, width: int, left: bool) -> None:
        pad = 0 if cells.scalar else self._pad_value(name)
        if cells.floating or (cells.dtype == BOOL and name != "labels" and name not in ALIGNED):
            shape = cells.shape if cells.scalar else (*cells.shape, width)
            batch[name] = filled(cells, shape, width, pad, cells.dtype, left, self._as_torch)
        elif pad != pad // 1:
            raise ValueError(f"column {name!r} holds integers, so its pad value cannot be {pad}. Make it floats.")
        else:
            fields.append((name, cells, width, int(pad), VALUES, left))

    def _add_audio(
        self, batch: Batch, fields: list[Field], audio: media.Arrays, mask: str, columns: dict[str, Any], fixed: int
    ) -> None:
        frames = media.frames_of(audio)
        width = audio.largest[0] if frames is None else self._width(frames, fixed)
        pad = self._pad_values.get(audio.name, 0)
        batch[audio.name] = audio.padded([width, *audio.largest[1:]], pad, self._as_torch)
        if mask in columns:
            given = read_tokens(columns.pop(mask), mask, audio.rows)
            if frames is not None:
                check_aligned(given, frames)
            fields.append((mask, given, given.longest if frames is None else width, 0, VALUES, False))
        elif frames is not None:
            fields.append((mask, frames, width, 0, ONES, False))

    def _add_derived(self, batch: Batch) -> None:
        if self._adds_positions and "input_ids" in batch and "position_ids" not in batch:
            mask = as_array(batch["attention_mask"]) != 0
            batch["position_ids"] = wrapped((mask.cumsum(-1, INT64) - 1) * mask, self._as_torch)
        if (
            self._model is not None
            and "decoder_input_ids" not in batch
            and getattr(batch.get("labels"), "ndim", 0) == 2
        ):
            shifted = self._model.prepare_decoder_input_ids_from_labels(labels=torch.as_tensor(batch["labels"]))
            batch["decoder_input_ids"] = shifted if self._as_torch else shifted.numpy()

    def _pad_value(self, name: str) -> float:
        if name in self._pad_values:
            return self._pad_values[name]
        if str(name).endswith("input_ids"):
            if self._pad_token_id is None:
                raise _no_pad_token(name)
            return self._pad_token_id
        if str(name).endswith("labels"):
            return self._label_pad
        return int(self._pad_type_id if str(name).endswith("token_type_ids") else name == "special_tokens_mask")

    def _width(self, cells: Cells, fixed: int) -> int:
        if not self._pads:
            return _common_length(cells, "Pass padding=True")
        if not fixed:
            return cells.longest + -cells.longest % self._multiple
        if cells.longest > fixed:
            raise ValueError(
                f"{cells.place(int(cells.lengths().argmax()))} has {cells.longest:,} values, more than "
                f"max_length={fixed:,}. Collators never truncate: do that when tokenizing, or raise max_length."
            )
        return fixed

    def _label_width(self, labels: Cells, inputs: Cells | None, input_width: int, fixed: int) -> int:
        if self._label_padding == "none" or (self._label_padding == "auto" and labels.floating):
            return _common_length(labels, 'If labels are sequences, pass label_padding="longest" or "inputs"')
        if self._label_padding != "inputs":
            return self._width(labels, fixed)
        if inputs is None:
            raise ValueError('label_padding="inputs" needs an input_ids column.')
        check_aligned(labels, inputs)
        return input_width

    def _custom_width(self, name: str, cells: Cells) -> int:
        # Floats are taken for vectors, whose size must not be rounded, unless they have a pad value.
        if cells.floating and name not in self._pad_values:
            return cells.longest
        return self._width(cells, self._fixed_width if cells.longest <= self._fixed_width else 0)


def _common_length(cells: Cells, remedy: str) -> int:
    if cells.shortest != cells.longest:
        lengths = cells.lengths()
        line = int(np.argmax(lengths != lengths[0]))
        raise ValueError(
            f"{cells.place(line)} has {lengths[line]:,} values and the first has {lengths[0]:,}. {remedy}."
        )
    return cells.longest


def _no_pad_token(name: str) -> ValueError:
    return ValueError(
        f"There is no pad token for column {name!r}. "
        "Set tokenizer.pad_token = tokenizer.eos_token, or pass pad_token_id=."
    )
