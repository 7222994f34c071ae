"""The rules for images and sound: as a model's input, or to fill the placeholders among its tokens."""

from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array
from fastbatch._core.buffers import as_array
from fastbatch._core.cells import Cells, as_lists, cells_of
from fastbatch._core.fill import ONES, VALUES
from fastbatch._core.lists import rank_of, read_tokens
from fastbatch.collators.arrays import Arrays, array_at, rows_of
from fastbatch.collators.batch import INT64, Batch, Draft
from fastbatch.collators.labelling import SHORTEST_RUN
from fastbatch.collators.rule import Rule
from fastbatch.common.log import warn
from fastbatch.table.columns import is_sequence
from fastbatch.table.media import DETAILS
from fastbatch.table.parts import sampled_rows
from fastbatch.table.row_source import Columns, RowSource

_MOST_CHANNELS = 4
_CHANNELS_FIRST = "Pass images as (height, width) or (channels, height, width), with equally many channels"
# The first of these columns that the rows have says how many axes the batch's images have.
_IMAGE_AXES = {
    "image_grid_thw": 2,  # Qwen2-VL: the patches of all images
    "image_grid_hws": 2,
    "spatial_shapes": 3,  # SigLIP 2: each image's patches
    "image_position_ids": 3,
    "aspect_ratio_ids": 6,  # Mllama: each row's images' tiles
    "pixel_attention_mask": 5,  # Idefics: each row's images
    "image_sizes": 4,  # Pixtral; LLaVA-NeXT has an axis more
}
_VIDEO_AXES = {"video_grid_thw": 2, "video_position_ids": 4}
_BY_ROW = "pixel_values", "pixel_attention_mask", "aspect_ratio_ids", "aspect_ratio_mask"
# Whisper's features have one of these numbers of bins first, and are padded to whole half seconds.
_WHISPER_BINS, _WHISPER_FRAMES, _HALF_SECOND = (80, 128), 3000, 50


class Joined(Rule):
    """A processor's batch is its outputs for each row, joined along the first axis and padded on the others."""

    turn = 2

    def settle(self) -> None:
        super().settle()
        names, name = self.names, self.name
        self.beside_tokens = "input_ids" in names
        self.pad = self.settings.pads.get(name, -1 if name.endswith("position_ids") else 0)
        has_patches = "spatial_shapes" in names
        self._by_row = name in _BY_ROW and not has_patches and not {*_BY_ROW[1:]}.isdisjoint(names)
        self.axes = 2 if name == "pixel_attention_mask" and has_patches else DETAILS.get(name, 0)
        if name == "pixel_values_videos":
            self.axes = next((axes for mark, axes in _VIDEO_AXES.items() if mark in names), 5)

    def measure(self, columns: Columns, draft: Draft) -> None:
        if not self.beside_tokens and not {"image_grid_thw", "video_grid_thw"} & {*self.names}:
            super().measure(columns, draft)
            return
        self.join(self.name, self.axes, columns[self.name], draft)
        if self.name == "aspect_ratio_mask":
            draft.afterwards += (_with_first_tiles,)

    def join(self, name: str, axes: int, values: Cells | list[Any], draft: Draft) -> None:
        rows: list[Any] = values if isinstance(values, list) else as_lists(values) if values.scalar else rows_of(values)
        parts = [self._parts(name, axes, value, draft, position) for position, value in enumerate(rows)]
        first = next(part for of_row in parts for part in of_row)
        nothing = np.zeros((int(self._by_row), *[0] * (first.ndim - 1)), first.dtype)
        places = [position for position, of_row in enumerate(parts) for _ in of_row or [nothing]]
        numbers = np.array(places) if draft.rows is None else draft.rows[places]
        arrays = Arrays([part for of_row in parts for part in of_row or [nothing]], name, numbers)
        draft.apart[name] = partial(arrays.joined, self.pad or 0)

    def _parts(self, name: str, axes: int, value: Any, draft: Draft, position: int) -> list[Array]:
        """A row's value with all the axes of a batch. Images that differ in size come as a list of arrays."""
        if value is None or (is_sequence(value) and not len(value)):
            return []
        is_list = isinstance(value, list) and getattr(value[0], "ndim", 0) > 1 and not self._by_row
        items = value if is_list else [value if is_sequence(value) else [value]]
        arrays = [array_at(item, name, draft.rows, position) for item in items]
        arrays = [array.astype(INT64) if name in DETAILS and array.dtype.kind in "iu" else array for array in arrays]
        return [array[(None,) * (axes - array.ndim)] for array in arrays]

    def per_token(self, columns: Columns, draft: Draft) -> None:
        return None


def _with_first_tiles(batch: Batch) -> None:
    """Mllama's vision model must see one tile of an image that is only padding."""
    as_array(batch["aspect_ratio_mask"])[..., 0] = 1


class Images(Joined):
    """Joined for a model with placeholders. Otherwise padded below and on the right, with a `pixel_mask`."""

    companions = ("pixel_mask",)

    def settle(self) -> None:
        super().settle()
        known, mark = self.settings.conventions, next((name for name in _IMAGE_AXES if name in self.names), None)
        self.axes = _IMAGE_AXES.get(mark or "", 4)
        has_placeholders = self.beside_tokens and bool(mark or known.placeholders or known.likely_placeholders)
        # None until a batch has shown it.
        self._joins = True if has_placeholders or mark == "image_grid_thw" else None
        if "pixel_mask" in self.names or not (self.beside_tokens or self._joins):
            self._joins = False
        self._may_switch = self._joins is None

    def measure(self, columns: Columns, draft: Draft) -> None:
        values = columns[self.name]
        if self._may_switch and not self._joins and isinstance(values, list):
            self._decide(values, draft)
        if not self._joins or isinstance(values, Cells):
            self._pad(columns, draft)
            return
        if "image_sizes" in columns:
            values = _with_image_axis(values, columns["image_sizes"])
        self.join(self.name, self.axes, values, draft)

    def _decide(self, values: list[Any], draft: Draft) -> None:
        """Chooses whether to join. Equally many images a row are a video's frames, unless rows have placeholders."""
        rank, counts = rank_of(values), {len(value) if is_sequence(value) else 0 for value in values}
        joins = 0 in counts or (rank == 4 and (len(counts) > 1 or counts == {1}))
        if self._joins is None:
            # Without inputs in the draft they are packed, and a line has no frames of its own.
            self._joins = joins or draft.inputs is None or self._has_runs(draft.inputs, values)
            if not self._joins and rank == 4:
                self._joins = self._are_no_frames(counts, getattr(draft.given, "source", None))
        elif joins and rank == 4:
            raise ValueError(
                f"column {self.name!r} had equally many images in each row, which were stacked as a video's frames, "
                "and now it differs. Give the collator the processor or model=, or give every video as many frames."
            )
        else:
            self._joins = joins

    def _are_no_frames(self, counts: set[int], source: RowSource | None) -> bool:
        if source is not None:
            rows = [row.get(self.name) for _, row in sampled_rows(source.select([self.name]))]
            return len(counts | {len(row) if is_sequence(row) else 0 for row in rows}) > 1
        if not self.settings.has_model and self.settings.conventions.wants_pixel_mask is None:
            warn(
                f"column {self.name!r} has equally many images in each row, and they are stacked as a video's frames. "
                "If they fill placeholders instead, or to be rid of this, give the collator the processor or model=."
            )
        return False

    def _has_runs(self, inputs: Cells, values: list[Any]) -> bool:
        """Whether each row with an image repeats one token, the same in all, as a processor repeats a placeholder."""
        repeated = [
            {token for token, run in groupby(ids) if SHORTEST_RUN <= len([*run]) < len(ids)}
            for ids, value in zip(map(np.ndarray.tolist, rows_of(inputs)), values, strict=False)
            if is_sequence(value) and len(value)
        ]
        return bool(set.intersection(*repeated) - {self.settings.pad_token_id})

    def _pad(self, columns: Columns, draft: Draft) -> None:
        images = Arrays(columns[self.name], self.name, draft.rows)
        mask = Arrays(columns["pixel_mask"], "pixel_mask", draft.rows) if "pixel_mask" in columns else None
        is_processed = self.settings.conventions.wants_pixel_mask is not None or (mask is not None and mask.rank == 3)
        if is_processed and images.rank == 4 and images.largest[0] == 1:  # Each row is a batch of one.
            images, mask = images.without_first_axis(), mask.without_first_axis() if mask and mask.rank == 3 else mask
        if mask is not None and mask.rank != 2:
            raise ValueError(f"{mask.place(0)} has the shape {mask.shapes[0]}. Pass it as (height, width).")
        if images.rank < 2 or (images.rank == 3 and images.largest[2] <= _MOST_CHANNELS < images.largest[0]):
            raise ValueError(f"{images.place(0)} has the shape {images.shapes[0]}. {_CHANNELS_FIRST}.")
        images.require_equal(slice(None, -2), _CHANNELS_FIRST)
        # A processor that makes no mask gives its model's own size, which must not be rounded.
        is_masked = self.settings.conventions.wants_pixel_mask is not False
        height, width = map(self.settings.cost.unfixed.width, images.largest[-2:]) if is_masked else images.largest[-2:]
        draft.apart[self.name] = partial(images.padded, [*images.largest[:-2], height, width], self.pad or 0)
        if mask is not None:
            draft.apart["pixel_mask"] = partial(mask.padded, [height, width], 0)
        elif is_masked:
            line_lengths = (np.arange(height) < images.lengths(-2)[:, None]) * images.lengths(-1)[:, None]
            lines = cells_of(None, line_lengths.ravel(), self.name, draft.rows)
            lines.shape = line_lengths.shape
            draft.fields.append(("pixel_mask", lines, width, 0, ONES, False))


def _with_image_axis(values: list[Any], sizes: Cells | list[Any]) -> list[Any]:
    """A row with a single size, and not a list of them, has a single image."""
    is_single = [True] * len(values) if isinstance(sizes, Cells) else [rank_of([size]) == 1 for size in sizes]
    pairs = zip(values, is_single, strict=True)
    return [as_array(value)[None] if single and is_sequence(value) else value for value, single in pairs]


class Audio(Joined):
    """Waveforms or features, padded along time. Without tokens beside them, they are the inputs that the mask is of."""

    turn = 1

    def settle(self) -> None:
        super().settle()
        settings, known = self.settings, self.settings.conventions
        self.pad = settings.pads.get(self.name, known.audio_pad or 0)
        self.companions = (f"{self.name}_mask" if self.beside_tokens else "attention_mask",)
        self._cost = settings.cost.unfixed if self.beside_tokens else settings.cost
        self._has_time_last = known.has_time_last
        self._may_be_clips = self.beside_tokens and self.name == "input_features" and "is_longer" not in self.names
        self._are_clips = self._may_be_clips and "feature_attention_mask" in self.names

    def measure(self, columns: Columns, draft: Draft) -> None:
        values, (mask,), known = columns[self.name], self.companions, self.settings.conventions
        if self._may_be_clips and isinstance(values, list):
            self._are_clips |= rank_of(values) == 3 or any(value is None for value in values)
        if self._are_clips:
            self.join(self.name, 3, values, draft)
            if mask in columns:
                self.join(mask, 2, columns[mask], draft)
            return
        audio = Arrays(values, self.name, draft.rows)
        # Some extractors, such as AST's, give a spectrogram of a fixed size under that name.
        is_spectrogram = self.name == "input_values" and audio.rank > 1
        if is_spectrogram and known.wants_audio_mask is None:
            raise ValueError(
                f"{audio.place(0)} has {audio.rank} axes. Pass each waveform as (samples,), as squeeze() gives."
            )
        time = int(self._is_time_last(audio))
        remedy = "Put time first, as in (frames, features), with equally many features, or pass the processor"
        audio.require_equal(slice(0, 1) if time else slice(1, None), remedy)
        frames, left = cells_of(None, audio.lengths(time), self.name, draft.rows), bool(known.pads_audio_left)
        is_fixed = time or is_spectrogram or "is_longer" in self.names
        shape = [*audio.largest]
        width = shape[time] = frames.longest if is_fixed else self.settings.width(frames, self._cost)
        draft.apart[self.name] = partial(audio.padded, shape, self.pad or 0, left=[time] * left)
        if mask in columns:
            given = read_tokens(columns[mask], mask, draft.rows)
            if not is_fixed:
                given.check_aligned(frames)
            draft.fields.append((mask, given, given.longest if is_fixed else width, 0, VALUES, left))
        elif known.wants_audio_mask is not False and (not is_fixed or frames.shortest < width):
            draft.fields.append((mask, frames, width, 0, ONES, left))

    def _is_time_last(self, audio: Arrays) -> bool:
        """Without a processor or a model, the first batch that shows it decides."""
        if audio.rank != 2 or self.name != "input_features":
            return False
        if self._has_time_last is not None:
            return self._has_time_last
        (first, last), varies = audio.largest, [len(set(sizes)) > 1 for sizes in zip(*audio.shapes, strict=True)]
        is_spectrogram = first in _WHISPER_BINS and (last % _HALF_SECOND == 0 or (varies[1] and last > _HALF_SECOND))
        if varies[0] or is_spectrogram or last == _WHISPER_FRAMES:
            self._has_time_last = not varies[0]
        return bool(self._has_time_last)
