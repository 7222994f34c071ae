# Shuffling, sorting, cutting and mixing rows.

MAX_ROWS = MAX_LENGTH = INT32_MAX
MAX_MIXTURE = FB_MAX_MIXTURE
# From here on, a second thread saves more than it costs to start.
cdef int64_t THREADED_ROWS = 1 << 21


def stream_key(*words):
    """The key of the random stream that these integers and strings name."""
    cdef uint64_t key = 0
    for word in words:
        key = fb_key(key, (int.from_bytes(word.encode(), "little") if isinstance(word, str) else int(word)) % 2**64)
    return key


cdef in_halves(work, offsets):
    """Calls work(first, last) over all segments: on two threads, which end here, if there are many rows."""
    count = len(offsets) - 1
    if offsets[count] < THREADED_ROWS or count < 2:
        return work(0, count)
    middle = int(np.searchsorted(offsets, offsets[count] // 2))
    helper = threading.Thread(target=work, args=(middle, count))
    helper.start()
    try:
        work(0, middle)
    finally:
        helper.join()


cdef Borrowed row_vector(array):
    cdef Borrowed held = vector(array, FB_I32)
    if held.span.length > INT32_MAX:
        raise ValueError(f"a plan has at most {MAX_ROWS:,} rows")
    return held


def shuffle_segments(source, offsets, uint64_t key):
    """A copy of `source`, or of 0, 1, 2, ... if it is None, shuffled within each segment."""
    cdef Borrowed given = None if source is None else row_vector(source)
    cdef Borrowed cuts = segments(offsets, INT32_MAX if given is None else given.span.length)
    cdef const int32_t *values = NULL if given is None else int32s(given)
    if int64s(cuts)[0] != 0:
        raise ValueError("the first segment must start at 0")
    cdef Borrowed out = output(int64s(cuts)[cuts.span.length - 1], INT32)

    def work(int64_t first, int64_t last):
        with nogil:
            fb_shuffle(values, int64s(cuts), first, last, key, int32s(out))

    in_halves(work, cuts.array)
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


def sort_rows(lengths):
    """Rows by falling length, ties by row number, and the offsets of the runs of equal length."""
    cdef Borrowed given = row_vector(lengths)
    cdef int64_t count = 0, rows = given.span.length
    cdef Borrowed order = output(rows, INT32)
    cdef fb_status status
    with nogil:
        status = fb_sort(int32s(given), rows, int32s(order))
    check(status)
    cdef int64_t room = min(rows, <int64_t>int32s(given)[int32s(order)[0]] + 1) if rows else 0
    cdef Borrowed runs = output(room + 1, INT64)
    with nogil:
        status = fb_find_runs(int32s(given), int32s(order), rows, room, int64s(runs), &count)
    check(status)
    return order.array, runs.array[: count + 1].copy()


def cut_by_budget(widths, order, int64_t max_rows, int64_t max_tokens):
    """The offsets of the fewest batches of sorted rows within both limits."""
    cdef Borrowed sizes = row_vector(widths), rows = row_vector(order), out = None
    cdef int64_t count = 0
    cdef int64_t *offsets = NULL
    cdef fb_status status
    for counting in (True, False):
        with nogil:
            status = fb_cut(
                int32s(sizes), sizes.span.length, int32s(rows), rows.span.length, max_rows, max_tokens, offsets, &count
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
    cdef Borrowed out = output(int64s(out_cuts)[batches.span.length], INT64)

    def work(int64_t first, int64_t last):
        with nogil:
            fb_gather(int32s(rows), int64s(cuts), int64s(batches), int64s(out_cuts), first, last, int64s(out))

    in_halves(work, out_cuts.array)
    return out.array, out_cuts.array


def split_steps(widths, indices, step_offsets, parts, int64_t ranks, int64_t batch_size):
    """Regroups step s of `indices`, in place, into parts[s] batches a rank. Returns the batches' offsets."""
    cdef Borrowed sizes = row_vector(widths), rows = changeable(indices, FB_I64)
    cdef Borrowed steps = segments(step_offsets, rows.span.length), counts = vector(parts, FB_I64)
    cdef int64_t step, written = 1
    cdef fb_status status = fb_status(FB_OK, 0)
    if counts.span.length != steps.span.length - 1 or not 1 <= ranks <= INT32_MAX:
        raise ValueError("each step needs a number of parts, and there must be a rank")
    if ((counts.array < 1) | (counts.array > np.diff(steps.array) // ranks)).any():
        raise ValueError("each part needs a row")
    cdef Borrowed out = output(counts.array.sum() * ranks + 1, INT64)
    int64s(out)[0] = int64s(steps)[0]
    with nogil:
        for step in range(counts.span.length):
            status = fb_split(
                int32s(sizes), sizes.span.length, int64s(rows) + int64s(steps)[step],
                int64s(steps)[step + 1] - int64s(steps)[step], int64s(counts)[step], ranks, batch_size,
                int64s(out) + written,
            )
            if status.code != FB_OK:
                break
            written += int64s(counts)[step] * ranks
    check(status)
    return out.array.cumsum()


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
