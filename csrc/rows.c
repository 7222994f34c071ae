#include "internal.h"

/* Most of a mask is padding at the rows' ends, which is skipped a word at a time. */
static const uint8_t NO_TOKENS[8] = {0};

void fb_find_rows(const uint8_t *mask, int64_t rows, int64_t width, fb_lead lead, int keeps_next, fb_row *found) {
    for (int64_t row = 0; row < rows; row++, mask += width) {
        int64_t first = 0, end = width, real = 0;
        while (end >= 8 && !memcmp(mask + end - 8, NO_TOKENS, 8)) end -= 8;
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

static fb_group group_of(const fb_row *found, int64_t rows) {
    fb_group group = {rows, 0, 0, 0};
    for (int64_t i = 0; i < rows; i++) {
        group.width = most(group.width, found[i].length);
        group.tokens += found[i].length, group.real += found[i].real;
    }
    return group;
}

static double row_cost(fb_group_cost cost, int64_t width) {
    return (double)width * (cost.slot + cost.pair * (double)width);
}

fb_status fb_group_rows(fb_row *found, int64_t rows, fb_group_cost cost, fb_group *groups, int64_t *count) {
    fb_group whole = group_of(found, rows);
    /* A second group cannot pay if it costs more than all the slots. */
    if (rows && cost.group >= row_cost(cost, whole.width) * (double)rows) {
        *groups = whole, *count = 1;
        return done();
    }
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
            double of_row = row_cost(cost, found[starts[run]].length);
            for (int64_t end = run + 1; end <= runs; end++) {
                double total = cost.group + of_row * (double)(starts[end] - starts[run]) + cheapest[end];
                if (end == run + 1 || total <= cheapest[run]) cheapest[run] = total, next[run] = end;
            }
        }
        *count = 0;
        for (int64_t run = 0; run < runs; run = next[run]) {
            int64_t members = starts[next[run]] - starts[run];
            qsort(found + starts[run], (size_t)members, sizeof *found, by_row);
            groups[(*count)++] = group_of(found + starts[run], members);
        }
    }
    free(starts);
    free(cheapest);
    return enough ? done() : fail(FB_NO_MEMORY, 0);
}

/* Writes `count` numbers that go from `first` by `step`, and returns where they end. */
FB_INLINE int64_t *write_range(int64_t *out, int64_t count, int64_t first, int64_t step) {
    for (int64_t k = 0; k < count; k++) out[k] = first + k * step;
    return out + count;
}

static void index_slots(int64_t width, fb_row span, int64_t slots, int64_t token, int64_t slot, const fb_indices *out) {
    int64_t first_place = span.row * width, end = span.start + span.length, padding = slots - span.length;
    write_range(out->token_slots + token, span.length, slot, 1);
    int64_t *rest = write_range(out->slot_tokens + slot, span.length, token, 1);
    write_range(rest, padding, token + span.length - 1, 0);
    rest = write_range(out->slot_places + slot, span.length, first_place + span.start, 1);
    /* A row that is shorter than its group has padding on one side or the other. */
    write_range(rest, padding, first_place + (end < width ? end : 0), 0);
    out->slot_places[slot] = first_place + span.first_column;
}

void fb_index_rows(int64_t width, const fb_row *found, const fb_group *groups, int64_t count, const fb_indices *out) {
    int64_t token = 0, slot = 0, i = 0;
    for (const fb_group *group = groups; group < groups + count; group++)
        for (int64_t last = i + group->rows; i < last; i++) {
            fb_row span = found[i];
            int64_t first_place = span.row * width;
            out->order[i] = span.row;
            out->cu_seqlens[i] = token;
            write_range(out->gather + token, span.length, first_place + span.start, 1);
            out->gather[token] = first_place + span.first_column;
            int64_t *rest = write_range(out->scatter + first_place, span.start, token, 0);
            rest = write_range(rest, span.length, token, 1);
            write_range(rest, width - span.start - span.length, token + span.length - 1, 0);
            if (out->token_slots) index_slots(width, span, group->width, token, slot, out);
            token += span.length, slot += group->width;
        }
    out->cu_seqlens[i] = token;
}
