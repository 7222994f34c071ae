"""What a collator returns, and how arrays get into it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastbatch._core.arguments import Int64s
from fastbatch._core.buffers import BFLOAT16
from fastbatch._core.cells import Cells
from fastbatch._core.fill import fill, fill_block

# (name, cells, width, pad value, content, whether to pad on the left), for the int64 block.
Field = tuple[str, Cells, int, Any, int, bool]

INT64, FLOAT32, BOOL = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.bool_)


class Batch(dict[str, Any]):
    """A dict of tensors that can be moved like one."""

    def to(self, device: Any, *, non_blocking: bool = False) -> "Batch":
        """Moves every tensor to the device, and returns this batch."""
        for name, value in self.items():
            if isinstance(value, Batch):
                value.to(device, non_blocking=non_blocking)
            elif isinstance(value, torch.Tensor):
                self[name] = value.to(device, non_blocking=non_blocking)
        return self


def write_fields(
    batch: Batch, fields: list[Field], as_torch: bool, slots: Int64s | None = None, first_position: int = 0
) -> None:
    """Adds the fields as views of one allocation, which a worker sends as one piece of shared memory."""
    block, places = fill_block(fields, slots, first_position)
    if block.ndim > 1:  # One call makes all the views, which halves their cost.
        for i, field in enumerate(torch.from_numpy(block).unbind() if as_torch else block):
            batch[places[i]] = field
    elif as_torch:
        view = torch.from_numpy(block).as_strided
        for name, shape, strides, start in places:
            batch[name] = view(shape, strides, start)
    else:
        for name, shape, _, start in places:
            batch[name] = block[start : start + int(np.prod(shape))].reshape(shape)


def filled(
    cells: Cells,
    shape: tuple[int, ...],
    width: int,
    pad: float,
    dtype: np.dtype[Any],
    left: bool,
    as_torch: bool,
    slots: Int64s | None = None,
) -> Any:
    """The cells, padded, in an allocation of their own. Doubles become float32."""
    dtype = FLOAT32 if dtype == np.float64 else dtype
    padded = slots is not None or cells.shortest < width
    bits = _bits(pad, dtype, cells.name) if padded and pad else 0
    return wrapped(fill(cells, width, bits, dtype, left, slots).reshape(shape), as_torch, cells.name)


def wrapped(array: NDArray[Any], as_torch: bool, name: str = "") -> Any:
    if array.dtype != BFLOAT16:
        return torch.from_numpy(array) if as_torch else array
    if not as_torch:
        raise ValueError(f'column {name!r} is bfloat16, which numpy lacks. Pass return_tensors="pt".')
    return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)


def _bits(pad: float, dtype: np.dtype[Any], name: str) -> int:
    if dtype == BFLOAT16:
        return int(torch.tensor(pad, dtype=torch.bfloat16).view(torch.int16))
    with np.errstate(all="ignore"):
        value = np.array(pad).astype(dtype)
    if value != pad and (dtype.kind != "f" or (np.isinf(value) and np.isfinite(pad))):
        raise ValueError(f"column {name!r} is {dtype}, which cannot hold the pad value {pad}. Change it in pad_values.")
    return int(value.view(f"i{dtype.itemsize}"))
