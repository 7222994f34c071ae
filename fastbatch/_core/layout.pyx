"""Where the real tokens of a padded batch are."""

import numpy as np

from fastbatch._core.buffers cimport *

KEEP_NONE, KEEP_FIRST, KEEP_LEFT = FB_KEEP_NONE, FB_KEEP_FIRST, FB_KEEP_LEFT


def lay_out(mask, int lead, bint keeps_next, costs):
    """Each group's (rows, width), the number of real tokens, and the arrays of fb_indices as one block, with
    their sizes. None if there is no row, or a row without a token."""
    # A copy, since the last kernel relies on what the first one read.
    cdef Borrowed given = borrow(np.array(mask, order="C"))
    if given.span.type != FB_BOOL or given.view.ndim != 2 or lead not in (KEEP_NONE, KEEP_FIRST, KEEP_LEFT):
        raise ValueError("expected a matrix of bools, and one of the KEEP constants")
    cdef int64_t rows = given.view.shape[0], width = given.view.shape[1], groups = 0, real, i
    cdef Borrowed spans = output(rows * sizeof(fb_row) // sizeof(int64_t), INT64), sizes = output(rows, INT64)
    cdef fb_row *found = <fb_row *>spans.span.data
    cdef const uint8_t *flags = <const uint8_t *>given.span.data
    cdef fb_group_cost cost = fb_group_cost(costs[0], costs[1], costs[2])
    cdef fb_status status
    with nogil:
        real = fb_find_rows(flags, rows, width, <fb_lead>lead, keeps_next, found)
        status = fb_group_rows(found, rows, cost, int64s(sizes), &groups)
    check(status)
    if not rows or not found[rows - 1].length:
        return None

    cdef int64_t tokens = 0, slots = 0, first = 0
    shapes = []
    for i in range(rows):
        tokens += found[i].length
    for i in range(groups):
        shapes.append((int64s(sizes)[i], found[first].length))
        slots += int64s(sizes)[i] * found[first].length
        first += int64s(sizes)[i]
    parts = [rows, rows + 1, tokens, tokens, slots, slots, slots]
    cdef Borrowed block = output(sum(parts), INT64)
    cdef int64_t *by_token = int64s(block) + 2 * rows + 1
    cdef int64_t *by_slot = by_token + 2 * tokens
    cdef fb_indices out = fb_indices(
        int64s(block), int64s(block) + rows, by_token, by_token + tokens, by_slot, by_slot + slots, by_slot + 2 * slots
    )
    with nogil:
        fb_index_rows(flags, width, found, int64s(sizes), groups, &out)
    return shapes, real, block.array, parts
