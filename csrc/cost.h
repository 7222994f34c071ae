/* What a padded batch costs, for every kernel that cuts rows. A width is what one part of a row costs alone, which the
 * planner's cost (fastbatch/planning/cost.py) has worked out. */
#ifndef FASTBATCH_COST_H
#define FASTBATCH_COST_H

#include "internal.h"

/* `widest` is the sum, over the parts, of each one's greatest width in the batch. */
FB_INLINE int64_t batch_cost(int64_t rows, int64_t widest) { return rows * widest; }

/* The most rows whose batch costs no more than `budget`. An empty row counts as 1, so that batches stay bounded. */
FB_INLINE int64_t rows_within(int64_t budget, int64_t widest) { return budget / most(widest, 1); }

FB_INLINE const int32_t *widths_of(const fb_widths *widths, int64_t row) {
    return widths->values + row * widths->parts;
}

/* Calls an inline function whose first argument is the number of parts, as a constant for the usual numbers. */
#define WITH_PARTS(parts, function, ...) \
    ((parts) == 1 ? function(1, __VA_ARGS__) : (parts) == 2 ? function(2, __VA_ARGS__) : function(parts, __VA_ARGS__))

/* Raises `widest`, which has an entry for each part, to hold one row more. Returns its sum. */
FB_INLINE int64_t widen(int32_t *FB_RESTRICT widest, const int32_t *FB_RESTRICT row, int64_t parts) {
    int64_t sum = 0;
    for (int64_t p = 0; p < parts; p++) sum += widest[p] = row[p] > widest[p] ? row[p] : widest[p];
    return sum;
}

FB_INLINE void reset(int32_t *widest, int64_t parts) { memset(widest, 0, (size_t)parts * sizeof *widest); }

FB_INLINE void swap_values(int32_t *values, int64_t a, int64_t b) {
    int32_t held = values[a];
    values[a] = values[b];
    values[b] = held;
}

/* bisect.c, for split.c. Orders `keys`, whose low halves are rows, so that batch b is [cuts[b], cuts[b + 1]) and costs
 * at most `max_cost`. Each halving is the cheapest, or with `even` the most even. `scratch` has room for `count`. */
void fb_bisect(const fb_widths *widths, int64_t *keys, int64_t count, int64_t batches, int64_t max_cost, int even,
               int64_t *scratch, int64_t *cuts);

#endif
