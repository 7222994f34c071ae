"""Packing a histogram of lengths."""

import numpy as np

cimport cython

from fastbatch._core.buffers cimport *
from fastbatch._core.buffers import MAX_ROWS
from fastbatch._core.plans import gather_batches, shuffle_segments, stream_key

MAX_CAPACITY = 1 << 26
# Refilled packs are repeated only as far as leaves this many rows to refill, and this many for each row of a pattern.
cdef int64_t REFILLED_ROWS = 1 << 16, REFILLED_COPIES = 4


@cython.final
cdef class Packing:
    """Patterns of lengths that fill packs, and the rows of a histogram that no pattern holds yet.

    Lengths fall strictly. The arrays are private copies, so the kernels can trust them.
    """

    cdef Borrowed lengths, counts, left, offsets, repeats, kinds, copies
    cdef fb_histogram histogram
    cdef fb_patterns patterns

    def __cinit__(self, lengths, counts, int64_t capacity):
        self.lengths, self.counts = vector(np.array(lengths), FB_I32), vector(np.array(counts), FB_I64)
        lengths, counts = self.lengths.array, self.counts.array
        if not 1 <= capacity <= MAX_CAPACITY or len(lengths) != len(counts):
            raise ValueError(f"the capacity must lie in [1, {MAX_CAPACITY:,}], and each length needs a count")
        if ((lengths < 1) | (lengths > capacity)).any() or (np.diff(lengths) >= 0).any():
            raise ValueError("lengths must fall strictly, within [1, capacity]")
        if ((counts < 0) | (counts > MAX_ROWS)).any() or counts.sum() > MAX_ROWS:
            raise ValueError(f"counts must not be negative, or add up to more than {MAX_ROWS:,}")
        cdef int64_t room = counts.sum() + 2
        self.left, self.offsets = borrow(counts.copy()), output(room, INT64)
        self.repeats, self.kinds, self.copies = output(room, INT32), output(room, INT32), output(room, INT32)
        int64s(self.offsets)[0] = 0
        self.histogram = fb_histogram(int32s(self.lengths), int64s(self.left), len(lengths), capacity)
        self.patterns = fb_patterns(
            int64s(self.offsets), int32s(self.repeats), int32s(self.kinds), int32s(self.copies), 0
        )

    def __len__(self):
        """The number of packs so far."""
        return int(self.repeats.array[: self.patterns.count].sum())

    def best_fit(self):
        """Packs all the rows that are left."""
        cdef fb_status status
        with nogil:
            status = fb_pack_best_fit(&self.histogram, &self.patterns)
        check(status)
        return self

    def least_slack(self, int64_t effort):
        cdef fb_status status
        with nogil:
            status = fb_pack_least_slack(&self.histogram, effort, &self.patterns)
        check(status)
        return self

    def relaxed(self, int64_t effort):
        cdef fb_status status
        with nogil:
            status = fb_pack_relaxed(&self.histogram, effort, &self.patterns)
        check(status)
        return self

    def refilled(self, uint64_t key):
        """As many packs, whose lengths look like random draws.

        Where patterns are repeated often, each pack that is refilled stands for 2 ** level packs, which takes next to
        no time. Their rows still differ. A pattern gives the lower levels the lower bits of its number of packs.
        """
        lengths, counts, capacity, offsets, repeats, kinds, copies = self.__reduce__()[1]
        rows, cuts = np.repeat(kinds, copies), np.append(0, copies.cumsum())[offsets]
        top = max(int(counts.sum() // max(REFILLED_COPIES * len(rows), REFILLED_ROWS)).bit_length() - 1, 0)
        found = []
        for level in range(top + 1):
            packs = np.repeat(np.arange(len(repeats), dtype=INT32), repeats >> level & (-1 if level == top else 1))
            packs = shuffle_segments(packs, np.array([0, len(packs)], INT64), stream_key(key, level, "packs"))
            members, ends = gather_batches(rows, cuts, packs.astype(INT64))
            refill_packs(lengths, members, ends, capacity, stream_key(key, level, "rows"))
            found.append((np.diff(ends), np.full(len(packs), 1 << level), members))
        sizes, repeats, kinds = map(np.concatenate, zip(*found))
        offsets, copies = np.append(0, sizes.cumsum()), np.ones(len(kinds), INT32)
        return restore_packing(lengths, counts, capacity, offsets, repeats, kinds, copies)

    def copy(self):
        return restore_packing(*self.__reduce__()[1])

    def __reduce__(self):
        count = self.patterns.count
        entries = int64s(self.offsets)[count]
        return restore_packing, (
            self.lengths.array.copy(), self.counts.array.copy(), self.histogram.capacity,
            self.offsets.array[: count + 1].copy(), self.repeats.array[:count].copy(),
            self.kinds.array[:entries].copy(), self.copies.array[:entries].copy(),
        )

    def deal(self, order, uint64_t key):
        """The indices and offsets of the packs, shuffled. `order` has the histogram's rows by falling length."""
        cdef Borrowed rows = row_vector(order)
        cdef int64_t packs = len(self)
        if self.left.array.any() or rows.span.length != self.counts.array.sum():
            raise ValueError("every row must be packed, and stand in `order`")
        in_turn = np.repeat(np.arange(self.patterns.count, dtype=INT32), self.repeats.array[: self.patterns.count])
        cdef Borrowed pattern_of = borrow(shuffle_segments(in_turn, np.array([0, packs], INT64), key))
        cdef Borrowed cursors = borrow(self.counts.array.cumsum() - self.counts.array)
        cdef Borrowed indices = output(rows.span.length, INT64), offsets = output(packs + 1, INT64)
        with nogil:
            fb_deal_packs(
                &self.patterns, int32s(pattern_of), packs, int32s(rows), int64s(cursors), int64s(indices), int64s(offsets)
            )
        return indices.array, offsets.array


def restore_packing(lengths, counts, capacity, offsets, repeats, kinds, copies):
    cdef Packing packing = Packing(lengths, counts, capacity)
    check_offsets(offsets, len(kinds), "patterns")
    uses = np.repeat(repeats, np.diff(offsets)).astype(INT64) * copies
    left = packing.counts.array - np.bincount(kinds, uses, len(counts)).astype(INT64)
    if (left < 0).any() or (uses < 1).any() or (copies < 1).any() or (np.diff(offsets) < 1).any():
        raise ValueError("these patterns do not fit the histogram")
    packing.left.array[:] = left
    packing.offsets.array[: len(offsets)], packing.repeats.array[: len(repeats)] = offsets, repeats
    packing.kinds.array[: len(kinds)], packing.copies.array[: len(copies)] = kinds, copies
    packing.patterns.count = len(repeats)
    return packing


def trade_rows(lengths, order, indices, offsets, int64_t capacity, uint64_t key):
    """Trades rows of nearly equal length between packs, in place."""
    cdef Borrowed sizes = row_vector(lengths), rows = row_vector(order), packed = changeable(indices, FB_I64)
    cdef Borrowed cuts = segments(offsets, min(packed.span.length, rows.span.length, sizes.span.length))
    cdef fb_status status
    if int64s(cuts)[0] != 0:
        raise ValueError("the first pack must start at 0")
    with nogil:
        status = fb_trade_rows(
            int32s(sizes), sizes.span.length, int32s(rows), int64s(packed), int64s(cuts), cuts.span.length - 1,
            capacity, key,
        )
    check(status)


def refill_packs(lengths, indices, offsets, int64_t capacity, uint64_t key):
    """Deals the rows among as many packs anew, at random, in place."""
    cdef Borrowed sizes = row_vector(lengths), packed = changeable(indices, FB_I64), cuts = changeable(offsets, FB_I64)
    cdef fb_status status
    check_offsets(offsets, min(packed.span.length, INT32_MAX), "offsets")
    if not 1 <= capacity <= MAX_CAPACITY:
        raise ValueError(f"the capacity must lie in [1, {MAX_CAPACITY:,}]")
    with nogil:
        status = fb_refill_packs(
            int32s(sizes), sizes.span.length, int64s(packed), int64s(cuts), cuts.span.length - 1, capacity, key
        )
    check(status)
