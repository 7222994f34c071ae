/* From patterns of lengths to packs of rows. */
#include "internal.h"

enum { REACH = 4, ROWS_AHEAD = 16 };

void fb_deal_packs(const fb_patterns *patterns, const int32_t *pattern_of, int64_t packs, const int32_t *order,
                   int64_t *cursors, int64_t *indices, int64_t *offsets) {
    int64_t filled = 0;
    for (int64_t pack = 0; pack < packs; pack++) {
        offsets[pack] = filled;
        for (int64_t e = patterns->offsets[pattern_of[pack]]; e < patterns->offsets[pattern_of[pack] + 1]; e++) {
            const int32_t *from = order + cursors[patterns->kinds[e]];
            FB_PREFETCH_PAST(from, ROWS_AHEAD);
            cursors[patterns->kinds[e]] += patterns->copies[e];
            for (int32_t copy = 0; copy < patterns->copies[e]; copy++) indices[filled++] = from[copy];
        }
    }
    offsets[packs] = filled;
}

fb_status fb_trade_rows(const int32_t *lengths, int64_t rows, const int32_t *order, int64_t *indices,
                        const int64_t *offsets, int64_t packs, int64_t capacity, uint64_t key) {
    int64_t count = offsets[packs];
    for (int64_t i = 0; i < count; i++)
        if (outside(order[i], rows) || outside(indices[i], rows)) return fail(FB_BAD_INDEX, i);
    int64_t *place_of = allocate(2 * rows + packs, sizeof *place_of);
    if (!place_of) return fail(FB_NO_MEMORY, 0);
    int64_t *pack_at = place_of + rows, *loads = pack_at + rows;
    for (int64_t pack = 0; pack < packs; pack++)
        for (int64_t i = offsets[pack]; i < offsets[pack + 1]; i++) {
            place_of[indices[i]] = i;
            pack_at[i] = pack;
            loads[pack] += lengths[indices[i]];
        }
    for (int64_t i = 0; i + 1 < count; i++) {
        int32_t a = order[i], b = order[i + 1 + draw_below(&key, least(REACH, count - i - 1))];
        int64_t place_a = place_of[a], place_b = place_of[b], change = (int64_t)lengths[a] - lengths[b];
        if (loads[pack_at[place_b]] + change > capacity || loads[pack_at[place_a]] - change > capacity) continue;
        loads[pack_at[place_b]] += change;
        loads[pack_at[place_a]] -= change;
        indices[place_of[a] = place_b] = a;
        indices[place_of[b] = place_a] = b;
    }
    free(place_of);
    return done();
}
