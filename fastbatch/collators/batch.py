"""What a collator returns, and how arrays get into it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from fastbatch._core.arguments import Array, DType, Int64s
from fastbatch._core.buffers import BFLOAT16
from fastbatch._core.cells import Cells
from fastbatch._core.fill import VALUES, fill, fill_apart, fill_block
from fastbatch.collators.settings import no_pad_token

# (name, cells, width, pad value, content, whether to pad on the left), for the int64 block.
Field = tuple[str, Cells, int, int, int, bool]

INT64, FLOAT32, BOOL = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.bool_)


class Batch(dict[str, Any]):
    """A dict of tensors that can be moved like one."""

    # Of a packed batch, whose tensors do not say which tokens are real.
    row_lengths: Int64s | None = None

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Batch":
        """Moves every tensor to the device, and returns this batch."""
        for name, value in self.items():
            if isinstance(value, Batch):
                value.to(device, non_blocking=non_blocking)
            elif isinstance(value, torch.Tensor):
                self[name] = value.to(device, non_blocking=non_blocking)
        return self


class Draft:
    """A batch that is measured but not yet allocated. `rows` has the rows' numbers, for errors.

    `given` is the batch as it was handed over, which may know its dataset and its place in training.
    """

    # The cells of `input_ids` and the width that they get, once they are measured.
    inputs: Cells | None = None
    width = 0
    has_own_labels = False
    # Where rows are packed: each one's slot in the lines of `width`, and the position of its first token.
    slots: Int64s | None = None
    first_position = 0
    # For a column of dicts: the fields of the batch around it.
    outer_fields: Sequence[Field] = ()
    # Each adds to the finished batch or changes it.
    afterwards: tuple[Callable[[Batch], None], ...] = ()

    def __init__(self, rows: Int64s | None, left: bool = False, given: object = None) -> None:
        self.rows, self.left, self.given = rows, left, given
        self.fields: list[Field] = []
        # What has no place among the int64 fields. Each is called with whether to make a tensor.
        self.apart: dict[str, Callable[[bool], object]] = {}

    def add(self, name: str, cells: Cells, width: int, pad: float | None, keeps_bools: bool = False) -> None:
        if cells.dtype is not BOOL and type(pad) is int and not cells.floating:  # Nearly all columns.
            self.fields.append((name, cells, 1 if cells.scalar else width, pad, VALUES, self.left))
            return
        if cells.scalar:
            pad, width = 0, 1
        if pad is None:
            raise no_pad_token(name)
        if (cells.floating and (cells.longest or self.slots is None)) or (keeps_bools and cells.dtype == BOOL):
            shape = cells.shape if cells.scalar else (*cells.shape, width) if self.slots is None else (-1, width)
            self.apart[name] = partial(filled, cells, shape, width, pad, self.left, self.slots)
        elif pad != pad // 1 and not cells.floating:
            raise ValueError(f"column {name!r} holds integers, so its pad value cannot be {pad}. Make it floats.")
        else:
            self.fields.append((name, cells, width, int(pad), VALUES, self.left))

    def filled(self, as_torch: bool) -> Batch:
        batch = Batch()
        for name in self.apart:
            batch[name] = self.apart[name](as_torch)
        if self.slots is None and get_worker_info() is None:
            # A tensor is made of an array in half the time that a view of another takes.
            fill_apart(self.fields, batch, torch.from_numpy if as_torch else np.asarray)
        else:
            self._fill_as_views(batch, as_torch)
        for finish in self.afterwards:
            finish(batch)
        return batch

    def _fill_as_views(self, batch: Batch, as_torch: bool) -> None:
        """Makes the fields views of one allocation, which a worker sends as one piece of shared memory."""
        block, places = fill_block(self.fields, self.slots, self.first_position)
        whole = torch.from_numpy(block) if as_torch else None
        for name, shape, strides, start in places:
            batch[name] = (
                np.ndarray(shape, INT64, block, start * 8) if whole is None else whole.as_strided(shape, strides, start)
            )


def filled(
    cells: Cells, shape: tuple[int, ...], width: int, pad: float, left: bool, slots: Int64s | None, as_torch: bool
) -> object:
    """The cells, padded, in an allocation of their own. Doubles become float32."""
    dtype = FLOAT32 if cells.dtype == np.float64 else cells.dtype
    bits = pad_bits(pad, dtype, cells.name) if pad and (slots is not None or cells.shortest < width) else 0
    return wrapped(fill(cells, width, bits, dtype, left, slots).reshape(shape), as_torch, cells.name)


def wrapped(array: Array, as_torch: bool, name: str = "") -> Array | torch.Tensor:
    if array.dtype != BFLOAT16:
        return torch.from_numpy(array) if as_torch else array
    if not as_torch:
        raise ValueError(f'column {name!r} is bfloat16, which numpy lacks. Pass return_tensors="pt".')
    return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)


def pad_bits(pad: float, dtype: DType, name: str) -> int:
    if dtype == BFLOAT16:
        return int(torch.tensor(pad, dtype=torch.bfloat16).view(torch.int16))
    with np.errstate(all="ignore"):
        value = np.array(pad).astype(dtype)
    if value != pad and (dtype.kind != "f" or (np.isinf(value) and np.isfinite(pad))):
        raise ValueError(f"column {name!r} is {dtype}, which cannot hold the pad value {pad}. Change it in pad_values.")
    return int(value.view(f"i{dtype.itemsize}"))
