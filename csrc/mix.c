#include "internal.h"

/* position x part / whole, rounded, for numbers of up to 40 bits, without 128-bit integers. */
static int64_t share_before(int64_t position, int64_t part, int64_t whole) {
    int64_t high = position * (part >> 20), low = position * (part & 0xfffff);
    return (high / whole << 20) + ((high % whole << 20) + low + whole / 2) / whole;
}

fb_status fb_mix(const int64_t *draws, const int64_t *sizes, int64_t sources, uint64_t key, const int64_t *positions,
                 int64_t count, int64_t *source_of, int64_t *row_of) {
    for (int64_t i = 0; i < count; i++) {
        int64_t position = positions[i], first = 0, end = sources;
        if (outside(position, draws[sources] - draws[0])) return fail(FB_BAD_INDEX, i);
        /* The two halves of the sources take turns in proportion; `position` counts within the chosen half. */
        while (end - first > 1) {
            int64_t middle = (first + end) / 2, part = draws[middle] - draws[first], whole = draws[end] - draws[first];
            int64_t before = share_before(position, part, whole);
            if (share_before(position + 1, part, whole) > before) position = before, end = middle;
            else position -= before, first = middle;
        }
        int64_t size = sizes[first];
        if (size <= 0) return fail(FB_BAD_LENGTH, i);
        source_of[i] = first;
        row_of[i] = fb_permuted(position % size, size, fb_key(fb_key(key, (uint64_t)first), (uint64_t)(position / size)));
    }
    return done();
}
