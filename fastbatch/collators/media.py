"""Padding images, waveforms, feature frames and other arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbatch._core.arguments import Int64s, round_up
from fastbatch._core.buffers import as_array, is_supported
from fastbatch._core.cells import Cells, cells_of, lines_of, place
from fastbatch._core.fill import ONES
from fastbatch.collators.batch import Field, filled

IMAGES = "pixel_values"
AUDIO = ("input_values", "input_features")
_MOST_CHANNELS = 4
# Whisper's features are (bins, 3000), time last and already padded.
_WHISPER_FRAMES = 3000


class Arrays:
    """One array from each row, all with the same number of axes."""

    def __init__(self, values: Any, name: str, rows: Int64s | None) -> None:
        self.name, self.rows = name, rows
        if isinstance(values, Cells):
            values = np.split(values.flat(values.dtype), values.lengths().cumsum()[:-1])
        self._arrays = [self._as_array(value, i) for i, value in enumerate(values)]
        self.rank = self._arrays[0].ndim
        for i, array in enumerate(self._arrays):
            if array.ndim != self.rank:
                raise ValueError(f"{self.place(i)} has {array.ndim} axes, not {self.rank}. Give every row as many.")
        self.shapes: Int64s = np.array([array.shape for array in self._arrays], np.int64)
        self.largest: list[int] = self.shapes.max(axis=0).tolist()

    def _as_array(self, value: Any, position: int) -> NDArray[Any]:
        try:
            array = as_array(value) if isinstance(value, (list, tuple)) or hasattr(value, "ndim") else None
        except ValueError:
            array = None
        if array is None or not array.ndim or not is_supported(array.dtype):
            found = "null" if value is None else type(value).__name__
            raise ValueError(f"{self.place(position)}: found {found}, not an array of numbers. Convert it to one.")
        return array

    def place(self, position: int) -> str:
        return place(self.name, self.rows, position)

    def require_equal(self, axes: slice, remedy: str) -> None:
        odd = np.flatnonzero((self.shapes[:, axes] != self.shapes[0, axes]).any(axis=1))
        if len(odd):
            shapes = [tuple(self.shapes[i].tolist()) for i in (odd[0], 0)]
            raise ValueError(f"{self.place(odd[0])} has the shape {shapes[0]}, beside {shapes[1]}. {remedy}.")

    def padded(self, shape: list[int], pad: float, as_torch: bool) -> Any:
        """The arrays in the first corner of `shape`. They keep their dtype, but for doubles."""
        short_axes = np.flatnonzero((self.shapes != shape).any(axis=0))
        outer = int(short_axes[-1]) if len(short_axes) else 0
        try:
            cells = lines_of(self._arrays, tuple(shape[:outer]), self.name, self.rows)
        except MemoryError as error:
            raise MemoryError(f"{self.place(int(self.shapes.max(axis=1).argmax()))} is too large. {error}") from None
        width = int(np.prod(shape[outer:], dtype=object))
        return filled(cells, (len(self._arrays), *shape), width, pad, cells.dtype, False, as_torch)


def pad_images(images: Arrays, multiple: int, pad: float, as_torch: bool) -> tuple[Any, Field]:
    """Images padded below and on the right, and their `pixel_mask`."""
    channels_first = "Pass images as (height, width) or (channels, height, width), with equally many channels"
    if images.rank < 2 or (images.rank == 3 and images.largest[2] <= _MOST_CHANNELS < images.largest[0]):
        raise ValueError(f"{images.place(0)} has the shape {tuple(images.shapes[0].tolist())}. {channels_first}.")
    images.require_equal(slice(None, -2), channels_first)
    height, width = (round_up(size, multiple) for size in images.largest[-2:])
    pixels = images.padded([*images.largest[:-2], height, width], pad, as_torch)
    line_lengths = (np.arange(height) < images.shapes[:, -2:-1]) * images.shapes[:, -1:]
    lines = cells_of(None, line_lengths.ravel(), images.name, images.rows)
    lines.shape = line_lengths.shape
    return pixels, ("pixel_mask", lines, width, 0, ONES, False)


def frames_of(audio: Arrays) -> Cells | None:
    """How many steps of time each row has, or None for features that their extractor has padded."""
    if audio.name == AUDIO[0] and audio.rank > 1:
        raise ValueError(
            f"{audio.place(0)} has {audio.rank} axes. Pass each waveform as (samples,), as squeeze() gives."
        )
    audio.require_equal(slice(1, None), "Put time first, as in (frames, features), with equally many features")
    if audio.rank == 2 and audio.largest[1] == _WHISPER_FRAMES:
        return None
    return cells_of(None, audio.shapes[:, 0], audio.name, audio.rows)
