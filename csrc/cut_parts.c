/* Batches of rows that have several parts, so that no one row is the widest. */
#include "cost.h"

enum { ROWS_AHEAD = 48 };

FB_INLINE void line_up(int64_t parts, const int32_t *values, fb_lineup out) {
    for (int64_t i = 0; i < out.count; i++) {
        FB_PREFETCH(values + out.order[least(i + ROWS_AHEAD, out.count - 1)] * parts);
        memcpy(out.widths + i * parts, values + out.order[i] * parts, (size_t)parts * sizeof *values);
    }
}

void fb_line_up(const fb_widths *widths, const fb_lineup *out) {
    WITH_PARTS(widths->parts, line_up, widths->values, *out);
}

/* Brings to the front of a batch, for each part, a row that is the widest in it. */
static void anchor(fb_lineup rows, int64_t start, int64_t end, const int32_t *widest) {
    for (int64_t p = 0, front = start; p < rows.parts; p++) {
        int64_t i = start;
        while (i < end - 1 && rows.widths[i * rows.parts + p] != widest[p]) i++;
        if (i < front) continue;
        for (int64_t q = 0; q < rows.parts; q++) swap_values(rows.widths, i * rows.parts + q, front * rows.parts + q);
        swap_values(rows.order, i, front++);
    }
}

FB_INLINE int64_t cut(int64_t parts, fb_lineup rows, int64_t max_rows, int64_t max_tokens, int full, int64_t *offsets) {
    int64_t batch = 0;
    for (int64_t start = 0, size; start < rows.count; start += size) {
        int32_t widest[FB_MAX_PARTS];
        int64_t limit = least(max_rows, rows.count - start);
        reset(widest, parts);
        int64_t width = widen(widest, rows.widths + start * parts, parts), before = width;
        for (size = 1; size < limit; size++, before = width) {
            width = widen(widest, rows.widths + (start + size) * parts, parts);
            if (batch_cost(size + 1, most(width, 1)) > max_tokens) break;
        }
        if (full) {
            /* If the next row is too wide to join, it joins all the same, and rows that do not make the width wait. */
            int64_t room = rows_within(max_tokens, width);
            int joins = size < limit && size < rows_within(max_tokens, before) && room >= parts;
            reset(widest, parts);
            for (int64_t i = 0; i < size + joins; i++) widen(widest, rows.widths + (start + i) * parts, parts);
            anchor(rows, start, start + size + joins, widest);
            size = joins ? room : size;
        }
        offsets[batch++] = start;
    }
    offsets[batch] = rows.count;
    return batch;
}

int64_t fb_cut_parts(const fb_lineup *rows, int64_t max_rows, int64_t max_tokens, int full, int64_t *offsets) {
    return WITH_PARTS(rows->parts, cut, *rows, max_rows, max_tokens, full, offsets);
}

FB_INLINE void find_widest(int64_t parts, const int32_t *widths, const int64_t *offsets, int64_t batches,
                           int32_t *out) {
    for (int64_t batch = 0; batch < batches; batch++) {
        int32_t widest[FB_MAX_PARTS];
        reset(widest, parts);
        for (int64_t i = offsets[batch], end = offsets[batch + 1]; i < end; i++)
            widen(widest, widths + i * parts, parts);
        memcpy(out + batch * parts, widest, (size_t)parts * sizeof *widest);
    }
}

void fb_find_widest(const fb_lineup *rows, const int64_t *offsets, int64_t batches, int32_t *widest) {
    WITH_PARTS(rows->parts, find_widest, rows->widths, offsets, batches, widest);
}
