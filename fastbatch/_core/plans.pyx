"""Shuffling, sorting, cutting and mixing rows."""

import threading

import numpy as np

from fastbatch._core.buffers cimport *
from fastbatch._core.lists import as_indices

MAX_MIXTURE = FB_MAX_MIXTURE
# From here on, a second thread saves more than it costs to start.
cdef int64_t THREADED_ROWS = 1 << 19
cdef int64_t MAX_DIGIT_BITS = 13


def stream_key(*words):
    """The key of the random stream that these integers and strings name."""
    cdef uint64_t key = 0
    for word in words:
        key = fb_key(key, (int.from_bytes(word.encode(), "little") if isinstance(word, str) else int(word)) % 2**64)
    return key


cdef in_halves(work, int64_t count, offsets=None):
    """Calls work(first, last) over `count` rows or segments: on two threads, which end here, if there are many rows."""
    rows = count if offsets is None else offsets[count]
    if rows < THREADED_ROWS or count < 2:
        return work(0, count)
    middle = count // 2 if offsets is None else int(np.searchsorted(offsets, rows // 2))
    helper = threading.Thread(target=work, args=(middle, count))
    helper.start()
    try:
        work(0, middle)
    finally:
        helper.join()


def shuffle_segments(source, offsets, uint64_t key, bint in_place=False, bint quick=False):
    """`source`, or 0, 1, 2, ... if it is None, shuffled within each segment."""
    cdef Borrowed given = changeable(source, FB_I32) if in_place else None if source is None else row_vector(source)
    cdef Borrowed cuts = segments(offsets, INT32_MAX if given is None else given.span.length)
    cdef int32_t *values = NULL
    if given is not None:
        values = int32s(given)
    if int64s(cuts)[0] != 0:
        raise ValueError("the first segment must start at 0")
    cdef Borrowed out = given if in_place else plan_output(int64s(cuts)[cuts.span.length - 1], INT32)

    def work(int64_t first, int64_t last):
        with nogil:
            fb_shuffle(values, int64s(cuts), first, last, key, quick, int32s(out))

    in_halves(work, cuts.span.length - 1, cuts.array)
    return out.array


def sample(int64_t size, int64_t count, uint64_t key):
    """`count` different numbers below `size`."""
    if not 0 <= count <= size:
        raise ValueError(f"cannot choose {count} of {size}")
    cdef Borrowed out = output(count, INT64)
    cdef int64_t i
    with nogil:
        for i in range(count):
            int64s(out)[i] = fb_permuted(i, size, key)
    return out.array


def narrow(values):
    """An int32 copy of int64 values, or None if one is negative or too large."""
    cdef Borrowed given = vector(values, FB_I64), out = plan_output(given.span.length, INT32)
    failed = []

    def work(int64_t first, int64_t last):
        cdef fb_status status
        with nogil:
            status = fb_narrow(int64s(given), first, last, int32s(out))
        failed.append(status.code != FB_OK)

    in_halves(work, given.span.length)
    return None if any(failed) else out.array


cdef Borrowed sort_by_digit(Borrowed lengths, Borrowed order, fb_digit digit):
    cdef int64_t rows = lengths.span.length, digits = digit.mask + 1
    cdef Borrowed out = plan_output(rows, INT32), counters = borrow(np.zeros((2, digits), INT64))
    cdef int32_t *source = NULL
    if order is not None:
        source = int32s(order)

    def count(int64_t first, int64_t last):
        with nogil:
            fb_count_digits(int32s(lengths), source, first, last, digit, int64s(counters) + (first > 0) * digits)

    def place(int64_t first, int64_t last):
        with nogil:
            fb_place_by_digit(
                int32s(lengths), source, first, last, digit, int64s(counters) + (first > 0) * digits, int32s(out)
            )

    in_halves(count, rows)
    # Within a digit the first half's rows go first, which keeps the pass stable.
    counts = counters.array.T
    counts[:] = counts.cumsum().reshape(digits, 2) - counts
    in_halves(place, rows)
    return out


def sort_rows(lengths):
    """Rows by falling length, ties by row number, and the offsets of the runs of equal length."""
    cdef Borrowed given = row_vector(lengths), order = None
    cdef int64_t count = 0, rows = given.span.length
    cdef fb_status status
    shortest, longest = (int(given.array.min()), int(given.array.max())) if rows else (0, 0)
    if shortest < 0:
        check(fb_status(FB_BAD_LENGTH, given.array.argmin()))
    bits = max((longest - shortest).bit_length(), 1)
    passes = -(-bits // MAX_DIGIT_BITS)
    digit_bits = -(-bits // passes)
    for shift in range(0, bits, digit_bits):
        order = sort_by_digit(given, order, fb_digit(longest, shift, (1 << digit_bits) - 1))
    cdef int64_t room = min(rows, longest - shortest + 1)
    cdef Borrowed runs = output(room + 1, INT64)
    with nogil:
        status = fb_find_runs(int32s(given), int32s(order), rows, room, int64s(runs), &count)
    check(status)
    return order.array, runs.array[: count + 1].copy()


def cut_by_budget(widths, order, int64_t max_rows, int64_t max_tokens, int64_t alike=1):
    """The offsets of batches of sorted rows within both limits: the fewest, unless several are to be `alike`."""
    cdef Borrowed sizes = row_vector(widths), rows = row_vector(order), out = None
    cdef int64_t count = 0
    cdef int64_t *offsets = NULL
    cdef fb_status status
    for counting in (True, False):
        with nogil:
            status = fb_cut(
                int32s(sizes), sizes.span.length, int32s(rows), rows.span.length, max_rows, max_tokens, alike,
                offsets, &count,
            )
        check(status)
        if counting:
            out = output(count + 1, INT64)
            offsets = int64s(out)
    return out.array


def blur_cuts(widths, order, offsets, int64_t max_tokens, uint64_t key):
    """Trades rows of like width across the cuts of `order`, in place."""
    cdef Borrowed sizes = row_vector(widths), rows = changeable(order, FB_I32)
    cdef Borrowed cuts = segments(offsets, rows.span.length)
    cdef fb_status status
    with nogil:
        status = fb_blur_cuts(
            int32s(sizes), sizes.span.length, int32s(rows), int64s(cuts), cuts.span.length - 1, max_tokens, key
        )
    check(status)


def gather_batches(order, offsets, chosen):
    """The indices and offsets of the chosen batches, one after another."""
    cdef Borrowed rows = row_vector(order), cuts = segments(offsets, rows.span.length)
    cdef Borrowed batches = borrow(as_indices(chosen, cuts.span.length - 1))
    cdef Borrowed out_cuts = borrow(np.concatenate([[0], np.diff(cuts.array)[batches.array].cumsum()]))
    cdef Borrowed out = plan_output(int64s(out_cuts)[batches.span.length], INT64)

    def work(int64_t first, int64_t last):
        with nogil:
            fb_gather(int32s(rows), int64s(cuts), int64s(batches), int64s(out_cuts), first, last, int64s(out))

    in_halves(work, batches.span.length, out_cuts.array)
    return out.array, out_cuts.array


def balance_steps(lengths, indices, offsets, int64_t step_batches):
    """Deals the rows of each `step_batches` batches anew, in place, so that those have like numbers of tokens."""
    cdef Borrowed sizes = row_vector(lengths), rows = changeable(indices, FB_I64)
    cdef Borrowed cuts = segments(offsets, rows.span.length)
    cdef int64_t first = 0, count, batches = cuts.span.length - 1
    cdef fb_status status = fb_status(FB_OK, 0)
    if step_batches < 1:
        raise ValueError("a step needs a batch")
    with nogil:
        while first < batches and status.code == FB_OK:
            count = min(step_batches, batches - first)
            status = fb_balance(int32s(sizes), sizes.span.length, int64s(rows), int64s(cuts) + first, count)
            first += count
    check(status)


def mix(draw_offsets, sizes, uint64_t key, positions):
    """The source and the source's row at each position of a mixture."""
    cdef Borrowed draws = segments(draw_offsets, FB_MAX_MIXTURE), rows = vector(sizes, FB_I64)
    cdef Borrowed chosen = vector(positions, FB_I64)
    cdef Borrowed source_of = output(chosen.span.length, INT64), row_of = output(chosen.span.length, INT64)
    cdef fb_status status
    if rows.span.length != draws.span.length - 1:
        raise ValueError("each source needs a size")
    with nogil:
        status = fb_mix(
            int64s(draws), int64s(rows), rows.span.length, key, int64s(chosen), chosen.span.length,
            int64s(source_of), int64s(row_of),
        )
    check(status)
    return source_of.array, row_of.array
