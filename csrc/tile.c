/* Rows of several parts in an order in which neighbours are alike in all of them. */
#include "cost.h"

enum { FEWEST_BITS = 4, MOST_BITS = 11 };

typedef struct {
    fb_lineup rows, spare;
    int64_t max_rows, max_tokens;
    uint64_t state;
    /* Each strip goes the other way than the one before, so a batch that spans both has like rows too. */
    char rises[FB_MAX_PARTS];
} tiling;

/* Rows that are neighbours: each part's extremes, and the sum of the part that they are sorted by. */
typedef struct {
    int64_t rows, sum;
    int32_t low[FB_MAX_PARTS], high[FB_MAX_PARTS];
} strip;

/* Copies `count` rows, sorted stably by a digit of their distance from `origin` in one part. */
FB_INLINE void sort_by_digit(int64_t parts, fb_lineup from, fb_lineup to, int64_t count, int64_t part, int32_t origin,
                             int shift, uint32_t mask) {
    uint32_t cursors[1 << MOST_BITS];
    memset(cursors, 0, (mask + 1) * sizeof *cursors);
    for (int64_t i = 0; i < count; i++)
        cursors[(uint32_t)abs(from.widths[i * parts + part] - origin) >> shift & mask]++;
    for (uint32_t digit = 0, before = 0; digit <= mask; digit++) {
        before += cursors[digit];
        cursors[digit] = before - cursors[digit];
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t place = cursors[(uint32_t)abs(from.widths[i * parts + part] - origin) >> shift & mask]++;
        to.order[place] = from.order[i];
        memcpy(to.widths + place * parts, from.widths + i * parts, (size_t)parts * sizeof *to.widths);
    }
}

static void sort_strip(tiling *t, int64_t start, const strip *s, int64_t part) {
    int64_t parts = t->rows.parts, range = s->high[part] - s->low[part];
    int32_t origin = t->rises[part] ? s->low[part] : s->high[part];
    fb_lineup home = {t->rows.order + start, t->rows.widths + start * parts, s->rows, parts};
    fb_lineup from = home, to = t->spare;
    int bits = FEWEST_BITS;
    while (bits < MOST_BITS && range >> bits && 4 * s->rows >> bits) bits++;
    for (int shift = 0; range >> shift; shift += bits) {
        WITH_PARTS(parts, sort_by_digit, from, to, s->rows, part, origin, shift, (1u << bits) - 1);
        fb_lineup sorted = to;
        to = from;
        from = sorted;
    }
    if (from.order != home.order) {
        memcpy(home.order, from.order, (size_t)s->rows * sizeof *home.order);
        memcpy(home.widths, from.widths, (size_t)(s->rows * parts) * sizeof *home.widths);
    }
    t->rises[part] ^= 1;
}

/* The rows from `start` on that are equally wide in `part`. */
FB_INLINE void read_run(int64_t parts, const int32_t *widths, int64_t start, int64_t end, int64_t part, strip *run) {
    int32_t low[FB_MAX_PARTS], high[FB_MAX_PARTS], width = widths[start * parts + part];
    int64_t at = start + 1;
    for (int64_t p = 0; p < parts; p++) low[p] = high[p] = widths[start * parts + p];
    for (; at < end && widths[at * parts + part] == width; at++)
        for (int64_t p = 1; p < parts; p++) {
            int32_t own = widths[at * parts + p];
            low[p] = own < low[p] ? own : low[p];
            high[p] = own > high[p] ? own : high[p];
        }
    for (int64_t p = 0; p < parts; p++) run->low[p] = low[p], run->high[p] = high[p];
    run->rows = at - start;
    run->sum = run->rows * width;
}

/* A strip of more rows has more padding in its own part, and less in the later ones, among which it can choose. Both
 * together are least where each part has as much. */
static int is_too_wide(const tiling *t, const strip *s, const strip *run, int64_t part, double allowed) {
    int64_t rows = s->rows + run->rows, later = t->rows.parts - 1 - part, ranges = 0, typical = 0;
    for (int64_t p = 0; p < t->rows.parts; p++) {
        int64_t low = least(s->low[p], run->low[p]), high = most(s->high[p], run->high[p]);
        ranges += p > part ? high - low : 0;
        typical += (low + high) / 2;
    }
    int64_t batch = most(least(t->max_rows, rows_within(t->max_tokens, typical)), 2);
    int64_t padding = batch_cost(rows, most(s->high[part], run->high[part])) - s->sum - run->sum;
    if (s->rows < batch || !ranges) return s->rows >= batch;
    double excess = (double)rows / (double)batch;
    for (int64_t p = 0; p < later; p++)
        excess *= 2.0 * (double)padding * (double)later / ((double)rows * (double)ranges);
    return excess > allowed;
}

/* Cuts rows that are sorted by `part` into strips, and orders each by the later parts. */
static void tile(tiling *t, int64_t start, int64_t end, int64_t part) {
    int64_t parts = t->rows.parts;
    for (strip s, run = {0}; start < end; start += s.rows) {
        double allowed = 1.0 + (double)draw_below(&t->state, 1024) / 512.0;
        if (!run.rows) WITH_PARTS(parts, read_run, t->rows.widths, start, end, part, &run);
        for (s = run; start + s.rows < end; s.rows += run.rows, s.sum += run.sum) {
            WITH_PARTS(parts, read_run, t->rows.widths, start + s.rows, end, part, &run);
            if (is_too_wide(t, &s, &run, part, allowed)) break;
            widen(s.high, run.high, parts);
            for (int64_t p = 0; p < parts; p++) s.low[p] = (int32_t)least(s.low[p], run.low[p]);
        }
        sort_strip(t, start, &s, part + 1);
        if (part + 2 < parts) tile(t, start, start + s.rows, part + 1);
    }
}

fb_status fb_tile(const fb_lineup *rows, int64_t first, int64_t max_rows, int64_t max_tokens, uint64_t key) {
    /* Only as many pages are touched as the largest strip needs. */
    int32_t *spare = allocate((1 + rows->parts) * rows->count, sizeof *spare);
    if (!spare) return fail(FB_NO_MEMORY, 0);
    tiling t = {*rows, {spare, spare + rows->count, rows->count, rows->parts}, max_rows, max_tokens, key, {0}};
    if (rows->parts > 1) tile(&t, first, rows->count, 0);
    free(spare);
    return done();
}
