"""What a batch costs, in tokens computed."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastbatch._core.arguments import Array, Int32s, Int64s, round_up
from fastbatch._core.buffers import MAX_LENGTH

NO_LIMIT = 1 << 62


def across(parts: Array) -> Array:
    """Each row's sum."""
    wide = np.result_type(parts, np.int64)
    return parts if parts.ndim == 1 else sum(parts.T[1:], parts[:, 0].astype(wide))  # numpy's own is slow on few parts.


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What rows cost end to end, without padding. `sizes` has the shape (rows, parts), or (rows,) for one part."""

    quadratic: float | None = None

    def widths(self, sizes: Array) -> Array:
        return sizes

    def of_parts(self, sizes: Array) -> Array:
        """What each size costs alone, which never falls as it grows. The kernels cut and balance by this."""
        widths = self.widths(sizes)
        return widths if self.quadratic is None else widths + np.square(widths, dtype=np.float64) / self.quadratic

    def of_rows(self, sizes: Array) -> Array:
        return across(self.of_parts(sizes))

    def of_batches(self, sizes: Array, offsets: Int64s) -> Array:
        """Batch i has the rows `sizes[offsets[i]:offsets[i + 1]]`, and one at least."""
        costs = self.of_rows(sizes)
        return np.add.reduceat(costs, offsets[:-1], dtype=np.result_type(costs, np.int64))


@dataclass(frozen=True)
class Padded(Cost):
    """Each part is as wide as its longest row or as `fixed`, rounded up. Collators take their widths from this."""

    multiple: int | None = None
    fixed: int = 0

    def width(self, longest: int) -> int:
        width = longest if longest > self.fixed else self.fixed
        return width + -width % self.multiple if self.multiple else width

    @property
    def unfixed(self) -> "Padded":
        return replace(self, fixed=0) if self.fixed else self

    def widths(self, sizes: Array) -> Array:
        if self.width(1) == 1:
            return sizes
        if self.width(math.ceil(sizes.max(initial=0))) > MAX_LENGTH:
            raise ValueError(f"pad_to_multiple_of={self.multiple:,} makes a row longer than {MAX_LENGTH:,}. Lower it.")
        return round_up(np.maximum(sizes, self.fixed), self.multiple or 1)

    def of_batches(self, sizes: Array, offsets: Int64s) -> Array:
        """Every row of a padded batch costs what its widest does. csrc/cost.h tells the kernels the same."""
        return np.multiply(np.diff(offsets), self.of_rows(np.maximum.reduceat(sizes, offsets[:-1])))


class Boxed(Padded):
    """The parts are an array's axes, so they multiply. As in `Collator`, only the last two are rounded."""

    def widths(self, sizes: Array) -> Array:
        return np.hstack([sizes[:, :-2], super().widths(sizes[:, -2:])])

    def of_rows(self, sizes: Array) -> Array:
        return np.asarray(self.widths(sizes).prod(axis=1, dtype=np.float64))


class Ticks(NamedTuple):
    """Costs as the kernels take them: 32-bit integers, rounded up, of which `per_token` make a token.

    That is a power of two, so scaling is exact, and a batch within a budget in ticks is within it in tokens.
    """

    values: Int32s
    per_token: float = 1

    def within(self, tokens: int | None) -> int:
        return NO_LIMIT if tokens is None else min(int(tokens * self.per_token), NO_LIMIT)


def in_ticks(costs: Array) -> Ticks:
    """Neighbouring parts that always cost the same, as a row's choices do, become one."""
    if costs.ndim > 1:
        parts = costs.T
        firsts = [0, *(p for p in range(1, len(parts)) if not _same(parts[p - 1], parts[p]))]
        if len(firsts) < len(parts):
            costs = costs[:, firsts] * np.diff([*firsts, len(parts)])
        costs = costs[:, 0] if len(firsts) == 1 else costs
    if costs.dtype == np.int32 and costs.ndim == 1:
        return Ticks(costs)
    largest = float(costs.max(initial=0)) * math.prod(costs.shape[1:])
    if costs.dtype.kind == "i" and largest <= MAX_LENGTH:
        return Ticks(np.ascontiguousarray(costs, np.int32))
    per_token = 2.0 ** min(30 - math.frexp(largest)[1], 60)
    return Ticks(np.ceil(costs * per_token).astype(np.int32, order="C"), per_token)


def _same(first: Array, second: Array) -> bool:
    return np.array_equal(first[:64], second[:64]) and np.array_equal(first, second)


def padding_of(collator: object) -> Padded:
    """What a collator's batches cost, so that planners round as it does. By attributes, which wrappers pass on."""
    declared, fixed = getattr(collator, "batch_cost", None), 0
    if isinstance(declared, Padded):
        fixed = declared.fixed
    elif getattr(collator, "padding", None) == "max_length":  # As Hugging Face's collators say it.
        limit = getattr(getattr(collator, "tokenizer", None), "model_max_length", 1)
        fixed = min(int(getattr(collator, "max_length", None) or limit), MAX_LENGTH)
    return Padded(getattr(collator, "pad_to_multiple_of", None), fixed)
