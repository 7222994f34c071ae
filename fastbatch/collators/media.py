"""The rules for images and for audio."""

from functools import partial

import numpy as np

from fastbatch._core.cells import cells_of
from fastbatch._core.fill import ONES, VALUES
from fastbatch._core.lists import read_tokens
from fastbatch.collators.batch import Draft
from fastbatch.collators.values import Arrays, Values
from fastbatch.table.row_source import Columns

_MOST_CHANNELS = 4
_CHANNELS_FIRST = "Pass images as (height, width) or (channels, height, width), with equally many channels"
# Whisper's features are (bins, 3000), time last and already padded.
_WHISPER_FRAMES = 3000


class Images(Values):
    """Padded below and on the right, with a `pixel_mask`."""

    turn, companions = 2, ("pixel_mask",)

    def measure(self, columns: Columns, draft: Draft) -> None:
        images = Arrays(columns[self.name], self.name, draft.rows)
        if images.rank < 2 or (images.rank == 3 and images.largest[2] <= _MOST_CHANNELS < images.largest[0]):
            raise ValueError(f"{images.place(0)} has the shape {tuple(images.shapes[0].tolist())}. {_CHANNELS_FIRST}.")
        images.require_equal(slice(None, -2), _CHANNELS_FIRST)
        height, width = map(self.settings.cost.unfixed.width, images.largest[-2:])
        draft.apart[self.name] = partial(images.padded, [*images.largest[:-2], height, width], self.pad or 0)
        if "pixel_mask" in columns:
            mask = Arrays(columns["pixel_mask"], "pixel_mask", draft.rows)
            draft.apart["pixel_mask"] = partial(mask.padded, [height, width], 0)
            return
        line_lengths = (np.arange(height) < images.shapes[:, -2:-1]) * images.shapes[:, -1:]
        lines = cells_of(None, line_lengths.ravel(), self.name, draft.rows)
        lines.shape = line_lengths.shape
        draft.fields.append(("pixel_mask", lines, width, 0, ONES, False))


class Audio(Values):
    """Waveforms, or features with time first. Without tokens beside them, they are the inputs that the mask is of."""

    turn = 1

    def settle(self) -> None:
        super().settle()
        beside_tokens = "input_ids" in self.names
        self.companions = (f"{self.name}_mask" if beside_tokens else "attention_mask",)
        self._cost = self.settings.cost.unfixed if beside_tokens else self.settings.cost

    def measure(self, columns: Columns, draft: Draft) -> None:
        audio, (mask,) = Arrays(columns[self.name], self.name, draft.rows), self.companions
        if self.name == "input_values" and audio.rank > 1:
            raise ValueError(
                f"{audio.place(0)} has {audio.rank} axes. Pass each waveform as (samples,), as squeeze() gives."
            )
        audio.require_equal(slice(1, None), "Put time first, as in (frames, features), with equally many features")
        is_padded = audio.rank == 2 and audio.largest[1] == _WHISPER_FRAMES
        frames = cells_of(None, audio.shapes[:, 0], self.name, draft.rows)
        width = audio.largest[0] if is_padded else self.settings.width(frames, self._cost)
        draft.apart[self.name] = partial(audio.padded, [width, *audio.largest[1:]], self.pad or 0)
        if mask in columns:
            given = read_tokens(columns[mask], mask, draft.rows)
            if not is_padded:
                given.check_aligned(frames)
            draft.fields.append((mask, given, given.longest if is_padded else width, 0, VALUES, False))
        elif not is_padded:
            draft.fields.append((mask, frames, width, 0, ONES, False))
