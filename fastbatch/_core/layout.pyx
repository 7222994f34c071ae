"""Where the real tokens of a padded batch are."""

import numpy as np

from fastbatch._core.buffers cimport *

KEEP_NONE, KEEP_FIRST, KEEP_LEFT = FB_KEEP_NONE, FB_KEEP_FIRST, FB_KEEP_LEFT


def lay_out(mask, int lead, bint keeps_next, costs):
    """Each group's fields of fb_group, and the arrays of fb_indices as one block, with their sizes.
    None if there is no row, or a row without a token."""
    cdef Borrowed given = borrow(np.asarray(mask, order="C"))
    if given.span.type != FB_BOOL or given.view.ndim != 2 or lead not in (KEEP_NONE, KEEP_FIRST, KEEP_LEFT):
        raise ValueError("expected a matrix of bools, and one of the KEEP constants")
    cdef int64_t rows = given.view.shape[0], width = given.view.shape[1], count = 0, tokens = 0, slots = 0, i
    cdef Borrowed of_rows = output(rows * sizeof(fb_row) // sizeof(int64_t), INT64)
    cdef Borrowed of_groups = output(rows * sizeof(fb_group) // sizeof(int64_t), INT64)
    cdef fb_row *found = <fb_row *>of_rows.span.data
    cdef fb_group *groups = <fb_group *>of_groups.span.data
    cdef fb_group_cost cost = fb_group_cost(costs[0], costs[1], costs[2])
    cdef fb_status status
    with nogil:
        fb_find_rows(<const uint8_t *>given.span.data, rows, width, <fb_lead>lead, keeps_next, found)
        status = fb_group_rows(found, rows, cost, groups, &count)
    check(status)
    for i in range(rows):
        if not found[i].real:
            return None
    if not rows:
        return None

    shapes = []
    for i in range(count):
        shapes.append((groups[i].rows, groups[i].width, groups[i].tokens, groups[i].real))
        tokens += groups[i].tokens
        slots += groups[i].rows * groups[i].width
    sizes = [rows, rows + 1, tokens, rows * width, tokens, slots, slots]
    cdef Borrowed block = output(sum(sizes), INT64)
    cdef fb_indices out
    out.order = int64s(block)
    out.cu_seqlens = out.order + rows
    out.gather = out.cu_seqlens + rows + 1
    out.scatter = out.gather + tokens
    out.token_slots = out.scatter + rows * width
    out.slot_tokens = out.token_slots + tokens
    out.slot_places = out.slot_tokens + slots
    with nogil:
        fb_index_rows(width, found, groups, count, &out)
    return shapes, block.array, sizes
