#include "internal.h"

void fb_find_rows(const uint8_t *mask, int64_t rows, int64_t width, fb_lead lead, int keeps_next, fb_row *found) {
    for (int64_t row = 0; row < rows; row++, mask += width) {
        int64_t first = 0, end = width, real = 0;
        while (end && !mask[end - 1]) end--;
        while (first < end && !mask[first]) first++;
        for (int64_t column = first; column < end; column++) real += mask[column] != 0;
        end += keeps_next && end && end < width;
        int64_t start = lead == FB_KEEP_LEFT ? 0 : lead == FB_KEEP_FIRST ? most(first - 1, 0) : first;
        fb_row span = {row, start, end - start, lead == FB_KEEP_FIRST ? 0 : start, real};
        found[row] = span;
    }
}

static int by_row(const void *a, const void *b) {
    const fb_row *x = a, *y = b;
    return (x->row > y->row) - (x->row < y->row);
}

static int by_falling_length(const void *a, const void *b) {
    const fb_row *x = a, *y = b;
    return x->length != y->length ? (x->length < y->length ? 1 : -1) : by_row(a, b);
}

/* Takes rows by falling length, and leaves them in the batch's order. */
static fb_group group_of(fb_row *found, int64_t rows) {
    fb_group group = {rows, found->length, 0, 0};
    for (int64_t i = 0; i < rows; i++) group.tokens += found[i].length, group.real += found[i].real;
    qsort(found, (size_t)rows, sizeof *found, by_row);
    return group;
}

fb_status fb_group_rows(fb_row *found, int64_t rows, fb_group_cost cost, fb_group *groups, int64_t *count) {
    qsort(found, (size_t)rows, sizeof *found, by_falling_length);
    /* Rows of one length always share a group, so only the starts of runs can be cuts. */
    int64_t *starts = allocate(2 * (rows + 1), sizeof *starts), runs = 0;
    double *cheapest = allocate(rows + 1, sizeof *cheapest);
    int enough = starts && cheapest;
    if (enough) {
        int64_t *next = starts + rows + 1;
        for (int64_t i = 0; i < rows; i++)
            if (!i || found[i].length != found[i - 1].length) starts[runs++] = i;
        starts[runs] = rows;
        for (int64_t run = runs - 1; run >= 0; run--) {
            double width = (double)found[starts[run]].length, row_cost = width * (cost.slot + cost.pair * width);
            for (int64_t end = run + 1; end <= runs; end++) {
                double total = cost.group + row_cost * (double)(starts[end] - starts[run]) + cheapest[end];
                if (end == run + 1 || total <= cheapest[run]) cheapest[run] = total, next[run] = end;
            }
        }
        *count = 0;
        for (int64_t run = 0; run < runs; run = next[run])
            groups[(*count)++] = group_of(found + starts[run], starts[next[run]] - starts[run]);
    }
    free(starts);
    free(cheapest);
    return enough ? done() : fail(FB_NO_MEMORY, 0);
}

void fb_index_rows(int64_t width, const fb_row *found, const fb_group *groups, int64_t count, const fb_indices *out) {
    int64_t token = 0, slot = 0, i = 0;
    for (const fb_group *group = groups; group < groups + count; group++)
        for (int64_t last = i + group->rows; i < last; i++) {
            fb_row span = found[i];
            int64_t first_place = span.row * width, end = span.start + span.length;
            out->order[i] = span.row;
            out->cu_seqlens[i] = token;
            for (int64_t column = 0; column < width; column++)
                out->scatter[first_place + column] = token + most(least(column, end - 1) - span.start, 0);
            for (int64_t k = 0; k < group->width; k++, slot++) {
                /* A row that is shorter than its group has padding on one side or the other. */
                int64_t column = k >= span.length ? (end < width ? end : 0) : k ? span.start + k : span.first_column;
                if (k < span.length) {
                    out->gather[token] = first_place + column;
                    out->token_slots[token++] = slot;
                }
                out->slot_places[slot] = first_place + column;
                out->slot_tokens[slot] = token - 1;
            }
        }
    out->cu_seqlens[i] = token;
}
