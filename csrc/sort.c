#include "internal.h"

fb_status fb_narrow(const int64_t *values, int64_t first, int64_t last, int32_t *out) {
    uint64_t bits = 0;
    for (int64_t i = first; i < last; i++) {
        bits |= (uint64_t)values[i];
        out[i] = (int32_t)values[i];
    }
    for (int64_t i = first; bits > INT32_MAX && i < last; i++)
        if ((uint64_t)values[i] > INT32_MAX) return fail(FB_BAD_LENGTH, i);
    return done();
}

FB_INLINE uint32_t digit_of(int32_t length, fb_digit digit) {
    return ((uint32_t)digit.longest - (uint32_t)length) >> digit.shift & digit.mask;
}

void fb_count_digits(const int32_t *lengths, const int32_t *from, int64_t first, int64_t last, fb_digit digit,
                     int64_t *counts) {
    for (int64_t i = first; i < last; i++) counts[digit_of(lengths[from ? from[i] : i], digit)]++;
}

void fb_place_by_digit(const int32_t *lengths, const int32_t *from, int64_t first, int64_t last, fb_digit digit,
                       int64_t *cursors, int32_t *to) {
    for (int64_t i = first; i < last; i++) {
        int32_t row = from ? from[i] : (int32_t)i;
        int32_t *place = to + cursors[digit_of(lengths[row], digit)]++;
        *place = row;
        FB_PREFETCH_PAST(place, 16); /* There are more streams than the processor can follow. */
    }
}

fb_status fb_find_runs(const int32_t *lengths, const int32_t *order, int64_t rows, int64_t room, int64_t *offsets,
                       int64_t *count) {
    int64_t runs = 0;
    offsets[0] = 0;
    for (int64_t start = 0; start < rows; start = offsets[++runs]) {
        if (runs == room) return fail(FB_BAD_LENGTH, start);
        /* Gallop, then bisect: `inside` is in the run and `beyond` is not. */
        int32_t length = lengths[order[start]];
        int64_t inside = start, jump = 1;
        for (; inside + jump < rows && lengths[order[inside + jump]] == length; jump *= 2) inside += jump;
        int64_t beyond = least(inside + jump, rows);
        while (beyond - inside > 1) {
            int64_t middle = inside + (beyond - inside) / 2;
            *(lengths[order[middle]] == length ? &inside : &beyond) = middle;
        }
        offsets[runs + 1] = beyond;
    }
    *count = runs;
    return done();
}
