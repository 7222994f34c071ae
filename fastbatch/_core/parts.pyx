"""Grouping rows that may have several parts."""

import numpy as np

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastbatch._core.buffers cimport *

MAX_PARTS = FB_MAX_PARTS


@cython.final
cdef class Widths:
    """What each part of each row costs alone, of shape (rows, parts) or (rows,). The values must not change."""

    cdef Borrowed held
    cdef fb_widths widths

    def __cinit__(self, values):
        self.held = borrow(values)
        values = self.held.array
        parts = values.shape[1] if values.ndim == 2 else 1
        if self.held.span.type != FB_I32 or values.ndim not in (1, 2) or not 1 <= parts <= FB_MAX_PARTS:
            raise TypeError(f"expected int32 widths of at most {FB_MAX_PARTS} parts, not {values.dtype} {values.shape}")
        if len(values) > INT32_MAX or values.min(initial=0) < 0:
            raise ValueError("there are too many rows, or a width is negative")
        if parts * int(values.max(initial=0)) > INT32_MAX and values.max(axis=0).sum(dtype=INT64) > INT32_MAX:
            raise ValueError(f"the parts' greatest widths add up to more than {INT32_MAX:,}")
        self.widths = fb_widths(int32s(self.held), len(values), parts)

    def __reduce__(self):
        return Widths, (self.held.array,)

    def split_steps(self, indices, step_offsets, fewest, most, int64_t pass_cost, int64_t ranks, int64_t batch_size):
        """Regroups step s of `indices`, in place, into fewest[s] to most[s] batches a rank. Returns their offsets."""
        cdef Borrowed rows = changeable(indices, FB_I64)
        cdef Borrowed steps = segments(step_offsets, min(rows.span.length, INT32_MAX))
        cdef Borrowed low = vector(fewest, FB_I64), high = vector(most, FB_I64)
        cdef int64_t step, pieces = 0, written = 1
        cdef fb_status status = fb_status(FB_OK, 0)
        cdef fb_pieces wanted
        if not low.span.length == high.span.length == steps.span.length - 1 or not 1 <= ranks <= INT32_MAX:
            raise ValueError("each step needs its numbers of pieces, and there must be a rank")
        if ((low.array < 1) | (low.array > high.array) | (high.array > np.diff(steps.array) // ranks)).any():
            raise ValueError("each piece needs a row")
        if pass_cost < 0:
            raise ValueError("a pass cannot cost less than nothing")
        cdef Borrowed out = output(high.array.sum() * ranks + 1, INT64)
        int64s(out)[0] = int64s(steps)[0]
        cdef int64_t interruptible_at = 0
        with nogil:
            for step in range(low.span.length):
                if int64s(steps)[step] >= interruptible_at:
                    interruptible_at = int64s(steps)[step] + (1 << 16)
                    with gil:
                        PyErr_CheckSignals()
                wanted.fewest, wanted.most, wanted.pass_cost = int64s(low)[step], int64s(high)[step], pass_cost
                status = fb_split(
                    &self.widths, int64s(rows) + int64s(steps)[step], int64s(steps)[step + 1] - int64s(steps)[step],
                    &wanted, ranks, batch_size, int64s(out) + written, &pieces,
                )
                if status.code != FB_OK:
                    break
                written += pieces * ranks
        check(status)
        return out.array[:written].cumsum()


@cython.final
cdef class Lineup:
    """The rows of an `order`, which its methods change in place, with a copy of their widths."""

    cdef Borrowed rows, widths
    cdef fb_lineup lineup

    def __cinit__(self, Widths widths not None, order):
        self.rows = changeable(order, FB_I32)
        cdef int64_t count = self.rows.span.length, parts = widths.widths.parts
        if count > INT32_MAX or (count and order.view(np.uint32).max() >= widths.widths.rows):
            raise IndexError("a row is out of range")
        self.widths = plan_output(count * parts, INT32)
        self.lineup = fb_lineup(int32s(self.rows), int32s(self.widths), count, parts)
        with nogil:
            fb_line_up(&widths.widths, &self.lineup)

    def tile(self, int64_t first, int64_t max_rows, int64_t max_tokens, uint64_t key):
        """Takes the rows from `first` on by falling first part, and makes neighbours alike in every part."""
        cdef fb_status status
        if first < 0:
            raise IndexError("a row is out of range")
        with nogil:
            status = fb_tile(&self.lineup, first, max_rows, max_tokens, key)
        check(status)

    def cut(self, int64_t max_rows, int64_t max_tokens, bint full):
        """The offsets of batches within both limits. Making them `full` moves rows."""
        cdef Borrowed out = output(self.lineup.count + 1, INT64)
        cdef int64_t count
        with nogil:
            count = fb_cut_parts(&self.lineup, max_rows, max_tokens, full, int64s(out))
        return out.array[: count + 1].copy()

    def widest(self, offsets):
        """Each part's greatest width in each batch."""
        cdef Borrowed cuts = segments(offsets, self.lineup.count)
        cdef Borrowed out = borrow(empty((cuts.span.length - 1, self.lineup.parts), INT32))
        with nogil:
            fb_find_widest(&self.lineup, int64s(cuts), cuts.span.length - 1, int32s(out))
        return out.array


@cython.final
cdef class Pools:
    """Runs of batches whose rows may be shuffled together: `groups` of them, which add at most `added` padding."""

    cdef Borrowed cuts, bounds
    cdef fb_pools pools
    cdef readonly int64_t groups, added

    def __cinit__(self, Widths widest not None, offsets, int64_t max_tokens, double price, uint64_t key):
        self.cuts, self.bounds = segments(np.array(offsets), INT32_MAX), output(widest.widths.rows, INT64)
        if self.cuts.span.length != widest.widths.rows + 1:
            raise ValueError("each batch needs its widths")
        self.pools.bounds = int64s(self.bounds)
        with nogil:
            fb_find_pools(&widest.widths, int64s(self.cuts), max_tokens, price, key, &self.pools)
        self.groups, self.added = self.pools.groups, self.pools.added

    def stir(self, order, int64_t pinned, uint64_t key):
        """Shuffles each pool's rows in place, but for the first `pinned` of each batch."""
        cdef Borrowed rows = changeable(order, FB_I32)
        if pinned < 0 or rows.span.length < int64s(self.cuts)[self.cuts.span.length - 1]:
            raise ValueError("the order must have every batch's rows")
        with nogil:
            fb_stir_pools(int32s(rows), int64s(self.cuts), &self.pools, pinned, key)
