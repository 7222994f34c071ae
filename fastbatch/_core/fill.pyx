"""Writing cells out as padded arrays, and masking their tokens."""

import numpy as np

from fastbatch._core.buffers cimport *
from fastbatch._core.cells cimport *
from fastbatch._core.cells import cells_of

VALUES, ONES, POSITIONS = <int>FB_VALUES, <int>FB_ONES, <int>FB_POSITIONS
SPECIAL, CONTINUES_WORD, OPEN_ENDED = <int>FB_SPECIAL, <int>FB_CONTINUES_WORD, <int>FB_OPEN_ENDED


def fill(Cells cells not None, int64_t width, int64_t pad_bits, dtype, bint left, slots=None):
    """A flat array of `dtype` with each line padded to `width`, or to its entry of `slots`."""
    cdef Borrowed widths = None if slots is None else vector(np.array(slots), FB_I64)
    cdef Borrowed out = batch_output(size_of(cells, width, widths), dtype, cells)
    cdef fb_layout layout = fb_layout(width, NULL, pad_bits, 0, FB_VALUES, out.span.type, left)
    if widths is not None:
        layout.slots = int64s(widths)
    write(cells, &layout, <void *>out.span.data)
    return out.array


cdef Cells measure(tuple fields, Borrowed widths, double *total):
    """Adds the fields' values to `total`, and returns the cells with the longest line. They must fit in memory."""
    cdef tuple field
    cdef Cells cells, largest = None
    for field in fields:
        if len(field) != 6 or type(field[1]) is not Cells or type(field[2]) is not int:
            raise TypeError("a field is (name, cells, width, pad, content, left)")
        cells = <Cells>field[1]
        total[0] += size_of(cells, field[2], None if cells.scalar else widths)
        if largest is None or cells.longest > largest.longest:
            largest = cells
    if total[0] * sizeof(int64_t) > MEMORY_BYTES:
        raise too_large(largest, total[0] * sizeof(int64_t))
    return largest


def fill_block(list fields, slots=None, int32_t first_position=0):
    """Writes (name, cells, width, pad, content, left) fields into one int64 array.

    Returns it with each field's (name, shape, strides, offset). With `slots`, lines take those
    widths, and each field is folded into rows of `width`.
    """
    cdef Borrowed widths = None if slots is None else vector(np.array(slots), FB_I64)
    cdef tuple given = tuple(fields)
    cdef Cells cells
    cdef fb_layout layout
    cdef double total = 0
    cdef int64_t width, size, start = 0
    cdef list places = []
    cdef Cells largest = measure(given, widths, &total)
    cdef Borrowed out = batch_output(total, INT64, largest)
    for name, cells, width, pad, content, left in given:
        layout = fb_layout(width, NULL, pad, first_position, <fb_content><int>content, FB_I64, left)
        size = <int64_t>size_of(cells, width, None if cells.scalar else widths)
        if cells.scalar:
            places.append((name, (size,), (1,), start))
        elif widths is not None:
            layout.slots = int64s(widths)
            places.append((name, (size // width if width else 1, width), (width, 1), start))
        elif len(cells.shape) == 1:
            places.append((name, (cells.count, width), (width, 1), start))
        else:
            shape = (*cells.shape, width)
            places.append((name, shape, tuple([int(np.prod(shape[i + 1 :])) for i in range(len(shape))]), start))
        write(cells, &layout, int64s(out) + start)
        start += size
    return out.array, places


def fill_apart(list fields, batch, wrap):
    """Puts the same fields into `batch`, each as what `wrap` makes of an array of its own."""
    cdef Cells cells
    cdef Borrowed out
    cdef fb_layout layout
    cdef int64_t width
    cdef tuple given = tuple(fields)
    cdef double total = 0
    measure(given, None, &total)
    for name, cells, width, pad, content, left in given:
        shape = (cells.count,) if cells.scalar else cells.shape + (width,)
        out = batch_output(size_of(cells, width, None), INT64, cells, shape)
        if out.span.length != cells.count * width:
            raise ValueError("the cells' shape and the width do not fit their lines")
        layout = fb_layout(width, NULL, pad, 0, <fb_content><int>content, FB_I64, left)
        write(cells, &layout, int64s(out))
        batch[name] = wrap(out.array)


def mask_tokens(Cells cells not None, marks, traits, int64_t mask_id, int64_t ignored_label, probabilities, uint64_t key):
    """The cells of the masked ids and of their labels. `probabilities` is (select, replace, randomize)."""
    lengths = cells.lengths()
    cdef Borrowed ids = borrow(cells.flat()), labels = output(ids.span.length, INT64)
    cdef Borrowed offsets = output(cells.count + 1, INT64), flags = vector(traits, FB_U8)
    cdef Borrowed marked = None if marks is None else vector(marks.view(np.uint8), FB_U8)
    cdef uint8_t *token_flags = NULL if marked is None else <uint8_t *>marked.span.data
    cdef double select, replace, randomize
    cdef fb_status status
    cdef Py_ssize_t i
    select, replace, randomize = probabilities
    if not (0 <= select <= 1 and 0 <= replace <= 1 and 0 <= randomize <= 1):
        raise ValueError("probabilities must lie between 0 and 1")
    if marked is not None and marked.span.length != ids.span.length:
        raise ValueError("`marks` needs an entry for each token")
    cdef fb_masking masking = fb_masking(
        <const uint8_t *>flags.span.data, flags.span.length, mask_id, ignored_label, select, replace, randomize
    )
    int64s(offsets)[0] = 0
    for i in range(cells.count):
        int64s(offsets)[i + 1] = int64s(offsets)[i] + cells.spans[i].length
    with nogil:
        status = fb_mask(int64s(ids), int64s(offsets), cells.count, token_flags, &masking, key, int64s(labels))
    if status.code != FB_OK:
        raise ValueError(
            f"{cells.place(status.row)}: a token id is outside the vocabulary of {flags.span.length:,}. "
            "Pass the tokenizer that made these ids."
        )
    cdef Cells masked = cells_of(ids.array, lengths, cells.name, cells.rows)
    cdef Cells answers = cells_of(labels.array, lengths, "labels", cells.rows)
    masked.shape = answers.shape = cells.shape
    return masked, answers
