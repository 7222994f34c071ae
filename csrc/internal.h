/* What the kernels share: statuses, the random stream, and the differences between compilers. */
#ifndef FASTBATCH_INTERNAL_H
#define FASTBATCH_INTERNAL_H

#include <stdlib.h>
#include <string.h>

#include "fastbatch.h"

#ifdef _MSC_VER
#include <intrin.h>
#define FB_INLINE static __forceinline
#define FB_RESTRICT __restrict
#define FB_PREFETCH(address) ((void)(address))
FB_INLINE int lowest_bit(uint64_t word) {
    unsigned long bit;
    _BitScanForward64(&bit, word);
    return (int)bit;
}
#else
#define FB_INLINE static inline __attribute__((always_inline))
#define FB_RESTRICT restrict
#define FB_PREFETCH(address) __builtin_prefetch(address)
FB_INLINE int lowest_bit(uint64_t word) { return __builtin_ctzll(word); }
#endif

enum { CACHE_LINE = 64, PREFETCHED_BYTES = 256 };

/* The address may lie past the array, where pointer arithmetic would be undefined. */
#define FB_PREFETCH_PAST(pointer, items) FB_PREFETCH((const void *)((uintptr_t)(pointer) + (uintptr_t)(items) * sizeof *(pointer)))

FB_INLINE fb_status fail(fb_code code, int64_t row) {
    fb_status status = {code, row};
    return status;
}

FB_INLINE fb_status done(void) { return fail(FB_OK, 0); }
FB_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
FB_INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
FB_INLINE int outside(int64_t index, int64_t size) { return (uint64_t)index >= (uint64_t)size; }

/* Zeroed, and never of size zero, so that NULL always means failure. */
FB_INLINE void *allocate(int64_t count, size_t size) { return calloc((size_t)count + 1, size); }

static inline int falling(const void *a, const void *b) {
    int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x < y) - (x > y);
}

/* A step's rows by falling length, as keys with the length in their high half and the row in their low one. */
FB_INLINE fb_status longest_first(const int32_t *lengths, int64_t rows, const int64_t *step, int64_t count,
                                  int64_t *keys) {
    for (int64_t i = 0; i < count; i++) {
        if (outside(step[i], rows)) return fail(FB_BAD_INDEX, i);
        if (lengths[step[i]] < 0) return fail(FB_BAD_LENGTH, i);
        keys[i] = (int64_t)lengths[step[i]] << 32 | step[i];
    }
    qsort(keys, (size_t)count, sizeof *keys, falling);
    return done();
}

/* SplitMix64 (Steele, Lea and Flood, 2014). */
FB_INLINE uint64_t scramble(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
    return x ^ (x >> 31);
}

FB_INLINE uint64_t draw(uint64_t *state) { return scramble(*state += 0x9e3779b97f4a7c15u); }

/* In [0, bound) for a bound of up to 2^32. All 64 bits are used, so the bias is below 2^-32. */
FB_INLINE int64_t draw_below(uint64_t *state, int64_t bound) {
    uint64_t bits = draw(state), range = (uint64_t)bound;
    return (int64_t)(((bits >> 32) * range + (((bits & 0xffffffffu) * range) >> 32)) >> 32);
}

/* Adds an entry to the pattern being written, which ends at offsets[count + 1]. */
FB_INLINE void add_to_pattern(fb_patterns *out, int64_t kind, int64_t copies) {
    int64_t entry = out->offsets[out->count + 1]++;
    out->kinds[entry] = (int32_t)kind;
    out->copies[entry] = (int32_t)copies;
}

FB_INLINE void open_pattern(fb_patterns *out) { out->offsets[out->count + 1] = out->offsets[out->count]; }

/* Keeps the open pattern for up to `wanted` packs, as far as the histogram has rows for it. */
FB_INLINE void close_pattern(fb_patterns *out, fb_histogram *histogram, int64_t wanted) {
    int64_t first = out->offsets[out->count], last = out->offsets[out->count + 1];
    for (int64_t e = first; e < last; e++) wanted = least(wanted, histogram->counts[out->kinds[e]] / out->copies[e]);
    if (wanted <= 0 || first == last) return;
    for (int64_t e = first; e < last; e++) histogram->counts[out->kinds[e]] -= wanted * out->copies[e];
    out->repeats[out->count++] = (int32_t)wanted;
}

#endif
