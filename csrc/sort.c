#include "internal.h"

enum { MAX_DIGIT_BITS = 13, LANES = 4 };

/* One stable counting pass over a digit of (longest - length). A NULL `from` stands for 0, 1, 2, ...
 * Each quarter of the input has its own counters: real data repeats one length so often that a
 * single counter would make every row wait for the store before it. */
FB_INLINE void sort_digit(const int32_t *lengths, int64_t rows, int32_t longest, int shift, int32_t digits,
                          uint32_t *counters, const int32_t *from, int32_t *to) {
#define ROW(i) (from ? from[i] : (int32_t)(i))
#define COUNTER(lane, row) counters[(((longest - lengths[row]) >> shift) & (digits - 1)) * LANES + (lane)]
    int64_t share = rows / LANES;
    memset(counters, 0, (size_t)digits * LANES * sizeof *counters);
    for (int64_t i = 0; i < share; i++)
        for (int lane = 0; lane < LANES; lane++) COUNTER(lane, ROW(lane * share + i))++;
    for (int64_t i = share * LANES; i < rows; i++) COUNTER(LANES - 1, ROW(i))++;
    uint32_t start = 0;
    for (int32_t i = 0; i < digits * LANES; i++) {
        uint32_t count = counters[i];
        counters[i] = start;
        start += count;
    }
    for (int64_t i = 0; i < share; i++)
        for (int lane = 0; lane < LANES; lane++) {
            int32_t row = ROW(lane * share + i);
            to[COUNTER(lane, row)++] = row;
        }
    for (int64_t i = share * LANES; i < rows; i++) to[COUNTER(LANES - 1, ROW(i))++] = ROW(i);
#undef ROW
#undef COUNTER
}

fb_status fb_sort(const int32_t *lengths, int64_t rows, int32_t *order) {
    if (rows == 0) return done();
    int32_t shortest = INT32_MAX, longest = 0;
    for (int64_t i = 0; i < rows; i++) {
        shortest = lengths[i] < shortest ? lengths[i] : shortest;
        longest = lengths[i] > longest ? lengths[i] : longest;
    }
    for (int64_t i = 0; shortest < 0; i++)
        if (lengths[i] < 0) return fail(FB_BAD_LENGTH, i);

    int bits = 1;
    while ((longest - shortest) >> bits) bits++;
    int passes = (bits + MAX_DIGIT_BITS - 1) / MAX_DIGIT_BITS, digit_bits = (bits + passes - 1) / passes;
    int32_t digits = 1 << digit_bits;
    uint32_t *counters = allocate(digits * LANES, sizeof *counters);
    int32_t *spare = allocate(passes > 1 ? rows : 0, sizeof *spare);
    fb_status status = counters && spare ? done() : fail(FB_NO_MEMORY, 0);
    if (status.code == FB_OK) {
        /* The passes alternate between two arrays, and the last must write `order`. */
        int32_t *to = passes % 2 ? order : spare;
        sort_digit(lengths, rows, longest, 0, digits, counters, NULL, to);
        for (int pass = 1; pass < passes; pass++) {
            const int32_t *from = to;
            to = to == order ? spare : order;
            sort_digit(lengths, rows, longest, pass * digit_bits, digits, counters, from, to);
        }
    }
    free(counters);
    free(spare);
    return status;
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
