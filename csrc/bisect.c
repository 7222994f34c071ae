/* Cutting a step whose rows have several parts: in two, along the part where that is best, and so on. */
#include "cost.h"

static void sort_by_part(const fb_widths *widths, int64_t *keys, int64_t count, int64_t part) {
    for (int64_t i = 0; i < count; i++) {
        int64_t row = keys[i] & INT32_MAX;
        keys[i] = (int64_t)widths_of(widths, row)[part] << 32 | row;
    }
    qsort(keys, (size_t)count, sizeof *keys, falling);
}

/* Whether rows this wide can always be cut into as many batches, none of them empty or too costly. */
static int fits(int64_t rows, int64_t width, int64_t batches, int64_t max_cost) {
    return rows >= batches && (!width || (rows - 1) / batches < rows_within(max_cost, width));
}

void fb_bisect(const fb_widths *widths, int64_t *keys, int64_t count, int64_t batches, int64_t max_cost, int even,
               int64_t *scratch, int64_t *cuts) {
    if (batches == 1) return;
    int32_t widest[FB_MAX_PARTS];
    int64_t best = INT64_MAX, best_part = 0, best_left = batches / 2, best_cut = count * best_left / batches;
    for (int64_t part = 0; part < widths->parts; part++) {
        sort_by_part(widths, keys, count, part);
        reset(widest, widths->parts);
        for (int64_t i = count; i--;) scratch[i] = widen(widest, widths_of(widths, keys[i] & INT32_MAX), widths->parts);
        reset(widest, widths->parts);
        for (int64_t cut = 1; cut < count; cut++) {
            int64_t width = widen(widest, widths_of(widths, keys[cut - 1] & INT32_MAX), widths->parts);
            int64_t before = batch_cost(cut, width), after = batch_cost(count - cut, scratch[cut]);
            for (int64_t left = batches / 2; left <= (batches + 1) / 2; left++) {
                int64_t cost = even ? most(before / left, after / (batches - left)) : before + after;
                if (cost < best && fits(cut, width, left, max_cost) &&
                    fits(count - cut, scratch[cut], batches - left, max_cost))
                    best = cost, best_part = part, best_left = left, best_cut = cut;
            }
        }
    }
    sort_by_part(widths, keys, count, best_part);
    cuts[best_left] = cuts[0] + best_cut;
    fb_bisect(widths, keys, best_cut, best_left, max_cost, even, scratch, cuts);
    keys += best_cut;
    fb_bisect(widths, keys, count - best_cut, batches - best_left, max_cost, even, scratch, cuts + best_left);
}
