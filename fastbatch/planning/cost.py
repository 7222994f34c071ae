"""What a batch costs, in tokens computed."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fastbatch._core.arguments import Array, Int32s, Int64s, round_up
from fastbatch._core.buffers import MAX_LENGTH


class Cost(Protocol):
    """`sizes` has the shape (rows, parts), or (rows,) for one part."""

    def of_rows(self, sizes: Int32s) -> Array:
        """Each row's cost alone, which never falls as it grows. The kernels cut and balance by this."""

    def of_batches(self, sizes: Int32s, offsets: Int64s) -> Array:
        """Batch i has the rows `sizes[offsets[i]:offsets[i + 1]]`, and one at least."""


def padded(rows: Int64s, widest: Array) -> Array:
    """Every row of a padded batch costs what its widest does. csrc/cost.h tells the kernels the same."""
    return rows * widest


@dataclass(frozen=True)
class Padded:
    """Each part is as wide as its longest row or as `fixed`, rounded up. Collators take their widths from this."""

    multiple: int | None = None
    fixed: int = 0

    def width(self, longest: int) -> int:
        width = longest if longest > self.fixed else self.fixed
        return width + -width % self.multiple if self.multiple else width

    @property
    def unfixed(self) -> "Padded":
        return Padded(self.multiple) if self.fixed else self

    def widths(self, sizes: Int32s) -> Int32s:
        if self.width(1) == 1:
            return sizes
        if self.width(int(sizes.max(initial=0))) > MAX_LENGTH:
            raise ValueError(f"pad_to_multiple_of={self.multiple:,} makes a row longer than {MAX_LENGTH:,}. Lower it.")
        return round_up(np.maximum(sizes, self.fixed), self.multiple or 1)

    def of_rows(self, sizes: Int32s) -> Array:
        return Summed().of_rows(self.widths(sizes))

    def of_batches(self, sizes: Int32s, offsets: Int64s) -> Array:
        return padded(np.diff(offsets), self.of_rows(np.maximum.reduceat(sizes, offsets[:-1])))


class Boxed(Padded):
    """The parts are an array's axes, so they multiply. As in `Collator`, only the last two are rounded."""

    def widths(self, sizes: Int32s) -> Int32s:
        return np.hstack([sizes[:, :-2], super().widths(sizes[:, -2:])])

    def of_rows(self, sizes: Int32s) -> Array:
        return np.asarray(self.widths(sizes).prod(axis=1, dtype=np.float64))


@dataclass(frozen=True)
class Summed:
    """Rows end to end, without padding."""

    def of_rows(self, sizes: Int32s) -> Array:
        return sizes if sizes.ndim == 1 else sizes.sum(axis=1, dtype=np.int64)

    def of_batches(self, sizes: Int32s, offsets: Int64s) -> Array:
        return np.add.reduceat(self.of_rows(sizes), offsets[:-1], dtype=np.int64)


def padding_of(collator: object) -> Padded:
    """What a collator's batches cost, so that planners round as it does. By attributes, which wrappers pass on."""
    own, fixed = getattr(collator, "batch_cost", None), 0
    if isinstance(own, Padded):
        fixed = own.fixed
    elif getattr(collator, "padding", None) == "max_length":  # As Hugging Face's collators say it.
        limit = getattr(getattr(collator, "tokenizer", None), "model_max_length", 1)
        fixed = min(int(getattr(collator, "max_length", None) or limit), MAX_LENGTH)
    return Padded(getattr(collator, "pad_to_multiple_of", None), fixed)
