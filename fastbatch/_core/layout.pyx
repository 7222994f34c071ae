"""Where the real tokens of a padded batch are, and which of them its rows share."""

import numpy as np

from fastbatch._core.buffers cimport *

KEEP_NONE, KEEP_FIRST, KEEP_LEFT = FB_KEEP_NONE, FB_KEEP_FIRST, FB_KEEP_LEFT


def lay_out(mask, int lead, bint keeps_next, costs, bint with_slots=True):
    """Each group's fields of fb_group, and the arrays of fb_indices as one block, with their sizes.
    Those of slots are left out unless `with_slots`. None if there is no row, or a row without a token."""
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
    sizes = [rows, rows + 1, tokens, rows * width] + ([tokens, slots, slots] if with_slots else [])
    cdef Borrowed block = output(sum(sizes), INT64)
    cdef fb_indices out
    out.order = int64s(block)
    out.cu_seqlens = out.order + rows
    out.gather = out.cu_seqlens + rows + 1
    out.scatter = out.gather + tokens
    out.token_slots = out.slot_tokens = out.slot_places = NULL
    if with_slots:
        out.token_slots = out.scatter + rows * width
        out.slot_tokens = out.token_slots + tokens
        out.slot_places = out.slot_tokens + slots
    with nogil:
        fb_index_rows(width, found, groups, count, &out)
    return shapes, block.array, sizes


def sort_prefixes(values, offsets):
    """The order of these rows by their tokens, and how many each then shares with the one before."""
    cdef Borrowed tokens = vector(values, FB_I64)
    cdef Borrowed starts = segments(offsets, tokens.view.shape[0])
    cdef Borrowed lengths = vector(np.diff(starts.array), FB_I64)
    cdef int64_t rows = lengths.view.shape[0]
    cdef Borrowed order = output(rows, INT64), shared = output(rows, INT64)
    cdef fb_status status
    with nogil:
        status = fb_sort_prefixes(
            int64s(tokens), 1, int64s(starts), int64s(lengths), rows, int64s(order), int64s(shared)
        )
    check(status)
    return order.array, shared.array


def prefix_tree(mask, values):
    """The arrays of fb_tree as one block, with their sizes. `values` has the shape (rows, width, depth).
    None if there is no row, or a row that has no token or has a gap."""
    cdef Borrowed given = borrow(np.asarray(mask, order="C"))
    if given.span.type != FB_BOOL or given.view.ndim != 2:
        raise ValueError("expected a matrix of bools")
    if np.ndim(values) != 3 or np.shape(values)[:2] != given.array.shape or not np.shape(values)[2]:
        raise ValueError("expected at least one value for each place of the mask")
    cdef Borrowed tokens = vector(np.ravel(values), FB_I64)
    cdef int64_t rows = given.view.shape[0], width = given.view.shape[1], depth = np.shape(values)[2], i, length
    cdef Borrowed of_rows = output(rows * sizeof(fb_row) // sizeof(int64_t), INT64), work = output(4 * rows, INT64)
    cdef fb_row *found = <fb_row *>of_rows.span.data
    cdef int64_t *starts = int64s(work)
    cdef int64_t *lengths = starts + rows
    cdef int64_t *order = lengths + rows
    cdef int64_t *shared = order + rows
    cdef fb_status status
    if not rows:
        return None
    fb_find_rows(<const uint8_t *>given.span.data, rows, width, FB_KEEP_NONE, 0, found)
    for i in range(rows):
        if not found[i].real or found[i].real != found[i].length:
            return None
        starts[i], lengths[i] = i * width + found[i].start, found[i].length
    with nogil:
        status = fb_sort_prefixes(int64s(tokens), depth, starts, lengths, rows, order, shared)
    check(status)

    cdef int64_t branches = 0, distinct = 0, keys = 0
    for i in range(rows):
        length = lengths[order[i]]
        if shared[i] < length:
            branches, distinct, keys = branches + 1, distinct + length - shared[i], keys + length
    sizes = [branches + 1, branches + 1, distinct, rows * width, keys]
    cdef Borrowed block = output(sum(sizes), INT64)
    cdef fb_tree out
    out.cu_seqlens_q = int64s(block)
    out.cu_seqlens_k = out.cu_seqlens_q + branches + 1
    out.gather = out.cu_seqlens_k + branches + 1
    out.scatter = out.gather + distinct
    out.keys = out.scatter + rows * width
    with nogil:
        fb_index_tree(width, starts, lengths, order, shared, rows, &out)
    return block.array, sizes
