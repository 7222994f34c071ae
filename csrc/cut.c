#include "cost.h"

/* A trade reaches REACH rows into each batch, and joins widths that differ by one part in LIKENESS. */
enum { REACH = 4, LIKENESS = 16, BATCHES_AHEAD = 8 };
/* To keep its neighbour's size, a batch goes without up to one row in HELD_SHARE, or one in FIRST_SHARE while fewer
 * than FIRST_BATCHES have that size. */
enum { HELD_SHARE = 20, FIRST_SHARE = 6, FIRST_BATCHES = 4 };

fb_status fb_cut(const int32_t *widths, int64_t rows, const int32_t *order, int64_t count, int64_t max_rows,
                 int64_t max_tokens, int64_t alike, int64_t *offsets, int64_t *batches) {
    int64_t batch = 0;
    for (int64_t start = 0, size = 0, since = 0; start < count; batch++) {
        if (outside(order[start], rows)) return fail(FB_BAD_INDEX, start);
        if (offsets) offsets[batch] = start;
        /* The first row is the widest. */
        int64_t room = least(max_rows, rows_within(max_tokens, widths[order[start]]));
        int64_t spared = room / (batch - since < FIRST_BATCHES ? FIRST_SHARE : HELD_SHARE);
        if (room != size && (batch - since >= alike || room - size > spared)) size = room, since = batch;
        start += least(most(size, 1), count - start);
    }
    if (offsets) offsets[batch] = count;
    *batches = batch;
    return done();
}

/* After a trade, a batch's widest row is still among its first REACH. Returns 0 for a bad row number. */
static int put_widest_first(const int32_t *widths, int64_t rows, int32_t *batch, int64_t size) {
    for (int64_t i = 0; i < least(size, REACH); i++) {
        int32_t row = batch[i];
        if (outside(row, rows)) return 0;
        if (widths[row] > widths[batch[0]]) batch[i] = batch[0], batch[0] = row;
    }
    return 1;
}

fb_status fb_blur_cuts(const int32_t *widths, int64_t rows, int32_t *order, const int64_t *offsets, int64_t batches,
                       int64_t max_tokens, uint64_t key) {
    for (int64_t batch = 1; batch < batches; batch++) {
        int64_t cut = offsets[batch], before = cut - offsets[batch - 1], after = offsets[batch + 1] - cut;
        FB_PREFETCH_PAST(order, offsets[least(batch + 2 * BATCHES_AHEAD, batches)]);
        int64_t coming = offsets[least(batch + BATCHES_AHEAD, batches)];
        for (int64_t i = most(coming - REACH, 0); i < least(coming + REACH, offsets[batches]); i++)
            FB_PREFETCH_PAST(widths, (uint32_t)order[i]);
        if (before == 0 || after == 0) continue;
        int64_t a = cut - 1 - draw_below(&key, least(before, REACH)), b = cut + draw_below(&key, least(after, REACH));
        int32_t row_a = order[a], row_b = order[b];
        if (outside(row_a, rows) || outside(row_b, rows)) return fail(FB_BAD_INDEX, cut);
        int64_t width_a = widths[row_a], width_b = widths[row_b];
        if (width_a == width_b || llabs(width_a - width_b) * LIKENESS > width_a) continue;
        if (batch_cost(after, width_a) > max_tokens || batch_cost(before, width_b) > max_tokens) continue;
        order[a] = row_b;
        order[b] = row_a;
        if (!put_widest_first(widths, rows, order + cut - before, before) ||
            !put_widest_first(widths, rows, order + cut, after))
            return fail(FB_BAD_INDEX, cut);
    }
    return done();
}

void fb_gather(const int32_t *order, const int64_t *offsets, const int64_t *chosen, const int64_t *out_offsets,
               int64_t first, int64_t last, int64_t *out) {
    for (int64_t i = first; i < last; i++) {
        int64_t coming = chosen[least(i + BATCHES_AHEAD, last - 1)];
        for (int64_t at = offsets[coming]; at < least(offsets[coming + 1], offsets[coming] + 64); at += 16)
            FB_PREFETCH(order + at);
        const int32_t *from = order + offsets[chosen[i]];
        int64_t *to = out + out_offsets[i], size = out_offsets[i + 1] - out_offsets[i];
        for (int64_t j = 0; j < size; j++) to[j] = from[j];
    }
}
