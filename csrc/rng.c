#include "internal.h"

enum { LOOKAHEAD = 64, CACHED_ROWS = 1 << 18, FEISTEL_ROUNDS = 8 };

uint64_t fb_key(uint64_t key, uint64_t word) { return scramble(draw(&key) ^ word); }

/* Fisher-Yates from the inside out: out[0, i) is always a shuffle of the first i values. */
FB_INLINE void insert(const int32_t *source, int64_t start, int64_t i, int64_t place, int32_t *out) {
    int32_t value = source ? source[start + i] : (int32_t)(start + i);
    out[start + i] = out[start + place];
    out[start + place] = value;
}

void fb_shuffle(const int32_t *source, const int64_t *offsets, int64_t first, int64_t last, uint64_t key, int quick,
                int32_t *out) {
    for (int64_t segment = first; segment < last; segment++) {
        int64_t start = offsets[segment], size = offsets[segment + 1] - start, i = 0;
        uint64_t state = fb_key(key, (uint64_t)segment);
        for (; quick && i + 1 < least(size, CACHED_ROWS); i += 2) {
            uint64_t bits = draw(&state);
            insert(source, start, i, (int64_t)((bits >> 32) * (uint64_t)(i + 1) >> 32), out);
            insert(source, start, i + 1, (int64_t)((bits & 0xffffffffu) * (uint64_t)(i + 2) >> 32), out);
        }
        for (; i < least(size, CACHED_ROWS); i++) insert(source, start, i, draw_below(&state, i + 1), out);
        while (i < size) {
            int64_t places[LOOKAHEAD], block = least(LOOKAHEAD, size - i);
            for (int64_t j = 0; j < block; j++) {
                places[j] = draw_below(&state, i + j + 1);
                FB_PREFETCH(out + start + places[j]);
            }
            for (int64_t j = 0; j < block; j++, i++) insert(source, start, i, places[j], out);
        }
    }
}

/* A Feistel network over the next power of four, applied until the result is in range. */
int64_t fb_permuted(int64_t index, int64_t size, uint64_t key) {
    int half = 2;
    while (half < 32 && ((uint64_t)1 << (2 * half)) < (uint64_t)size) half++;
    uint64_t mask = ((uint64_t)1 << half) - 1, value = (uint64_t)index;
    do {
        uint64_t high = value >> half, low = value & mask, state = key;
        for (int round = 0; round < FEISTEL_ROUNDS; round++) {
            uint64_t mixed = (high + scramble(draw(&state) ^ low)) & mask;
            high = low;
            low = mixed;
        }
        value = high << half | low;
    } while (value >= (uint64_t)size);
    return (int64_t)value;
}
