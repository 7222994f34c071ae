#include <float.h>

#include "internal.h"

#if defined(__GNUC__) && defined(__x86_64__) && !defined(_MSC_VER)
#include <immintrin.h>
#define HAS_AVX2_BUILD 1
#else
#define HAS_AVX2_BUILD 0
#endif

enum { SHORT_LINE_BYTES = 1024, BLOCK = 8, MOST_BLOCKS = 12, LINES_AHEAD = 2, FOLLOWED_BYTES = 2048 };

/* A short line goes in blocks, the last of which overlaps the one before, so that its loop has no tail. */
#define CONVERT(from_type, to_type)                                                 \
    {                                                                               \
        const from_type *FB_RESTRICT from = span.data;                              \
        to_type *FB_RESTRICT to = out;                                              \
        if (span.length < BLOCK || span.length > BLOCK * MOST_BLOCKS)               \
            for (int64_t i = 0; i < span.length; i++) to[i] = (to_type)from[i];     \
        else                                                                        \
            for (int64_t next = 0; next < span.length; next += BLOCK) {             \
                int64_t at = least(next, span.length - BLOCK);                      \
                for (int i = 0; i < BLOCK; i++) to[at + i] = (to_type)from[at + i]; \
            }                                                                       \
    }

#define INTEGER_CASES(to_type)                                         \
    case FB_BOOL:                                                      \
    case FB_U8: CONVERT(uint8_t, to_type) return FB_OK;                \
    case FB_I8: CONVERT(int8_t, to_type) return FB_OK;                 \
    case FB_I16: CONVERT(int16_t, to_type) return FB_OK;               \
    case FB_U16: CONVERT(uint16_t, to_type) return FB_OK;              \
    case FB_I32: CONVERT(int32_t, to_type) return FB_OK;               \
    case FB_U32: CONVERT(uint32_t, to_type) return FB_OK;              \
    case FB_I64: CONVERT(int64_t, to_type) return FB_OK;

#if HAS_AVX2_BUILD
/* Masks and type ids are stored as bytes, which compilers widen one at a time. */
__attribute__((target("avx2"))) static inline void widen_bytes(const int8_t *from, int64_t count, int64_t *to) {
    for (int64_t next = 0; next < count; next += BLOCK) {
        int64_t at = least(next, count - BLOCK);
        __m128i bytes = _mm_loadl_epi64((const void *)(from + at));
        _mm256_storeu_si256((void *)(to + at), _mm256_cvtepi8_epi64(bytes));
        _mm256_storeu_si256((void *)(to + at + 4), _mm256_cvtepi8_epi64(_mm_srli_epi64(bytes, 32)));
    }
}
#endif

FB_INLINE fb_code to_int64(fb_span span, int avx2, void *out) {
#if HAS_AVX2_BUILD
    if (avx2 && span.type == FB_I8 && span.length >= BLOCK) {
        widen_bytes(span.data, span.length, out);
        return FB_OK;
    }
#endif
    (void)avx2;
    switch (span.type) {
        INTEGER_CASES(int64_t)
    case FB_U64:
        for (int64_t i = 0; i < span.length; i++)
            if (((const uint64_t *)span.data)[i] > INT64_MAX) return FB_OVERFLOW;
        CONVERT(uint64_t, int64_t) return FB_OK;
    default: return FB_BAD_TYPE;
    }
}

FB_INLINE fb_code to_float32(fb_span span, void *out) {
    int overflows = 0;
    switch (span.type) {
        INTEGER_CASES(float)
    case FB_U64: CONVERT(uint64_t, float) return FB_OK;
    case FB_F64:
        for (int64_t i = 0; i < span.length; i++) {
            double value = ((const double *)span.data)[i], size = value < 0 ? -value : value;
            overflows |= (size > FLT_MAX) & (size <= DBL_MAX);
        }
        if (overflows) return FB_OVERFLOW;
        CONVERT(double, float) return FB_OK;
    default: return FB_BAD_TYPE;
    }
}

FB_INLINE fb_code write_values(fb_span span, fb_type type, int64_t size, int avx2, void *out) {
    if (span.length == 0) return FB_OK;
    if (span.type == type) {
        memcpy(out, span.data, (size_t)(span.length * size));
        return FB_OK;
    }
    if (type == FB_BOOL && span.type == FB_I64) { /* Python's bools are read as integers */
        CONVERT(int64_t, uint8_t) return FB_OK;
    }
    return type == FB_I64 ? to_int64(span, avx2, out) : type == FB_F32 ? to_float32(span, out) : FB_BAD_TYPE;
}

FB_INLINE void repeat(int64_t bits, int64_t size, int64_t count, void *out) {
    if (size == 1 || bits == 0) memset(out, (uint8_t)bits, (size_t)(count * size));
    else if (size == 8) for (int64_t i = 0; i < count; i++) ((int64_t *)out)[i] = bits;
    else if (size == 4) for (int64_t i = 0; i < count; i++) ((uint32_t *)out)[i] = (uint32_t)bits;
    else for (int64_t i = 0; i < count; i++) ((uint16_t *)out)[i] = (uint16_t)bits;
}

/* What `fb_locate` has not asked for yet. Beyond a certain length, the processor follows by itself. */
FB_INLINE void prefetch_rest(fb_span span) {
    int64_t bytes = least(span.length * fb_type_size(span.type), FOLLOWED_BYTES);
    for (int64_t at = PREFETCHED_BYTES; at < bytes; at += CACHE_LINE) FB_PREFETCH((const char *)span.data + at);
}

FB_INLINE fb_status fill(const fb_span *spans, int64_t count, fb_layout layout, int avx2, char *out) {
    int64_t size = fb_type_size(layout.type);
    if (layout.content != FB_VALUES && layout.type != FB_I64) return fail(FB_BAD_TYPE, 0);
    /* Padding each short line by itself costs more in mispredicted branches than writing some bytes twice. */
    int padded_at_once = !layout.slots && layout.width * size <= SHORT_LINE_BYTES;
    if (padded_at_once) repeat(layout.pad, size, count * layout.width, out);
    for (int64_t line = 0; line < count; line++) {
        fb_span span = spans[line];
        int64_t width = layout.slots ? layout.slots[line] : layout.width, padding = width - span.length;
        if (padding < 0) return fail(FB_BAD_LENGTH, line);
        void *values = layout.left ? out + padding * size : out;
        if (layout.content == FB_VALUES) {
            if (!padded_at_once && line + LINES_AHEAD < count) prefetch_rest(spans[line + LINES_AHEAD]);
            fb_code code = write_values(span, layout.type, size, avx2, values);
            if (code != FB_OK) return fail(code, line);
        } else if (layout.content == FB_ONES) {
            repeat(1, 8, span.length, values);
        } else {
            for (int64_t i = 0; i < span.length; i++) ((int64_t *)values)[i] = layout.first_position + i;
        }
        if (!padded_at_once && padding) repeat(layout.pad, size, padding, layout.left ? out : out + span.length * size);
        out += width * size;
    }
    return done();
}

#if HAS_AVX2_BUILD
__attribute__((target("avx2"))) static fb_status fill_avx2(const fb_span *spans, int64_t count, fb_layout layout,
                                                           char *out) {
    return fill(spans, count, layout, 1, out);
}

int fb_has_avx2(void) { return __builtin_cpu_supports("avx2") != 0; }
#else
#define fill_avx2(spans, count, layout, out) fill(spans, count, layout, 0, out)
int fb_has_avx2(void) { return 0; }
#endif

fb_status fb_fill(const fb_span *spans, int64_t count, const fb_layout *layout, int avx2, void *out) {
    return avx2 ? fill_avx2(spans, count, *layout, out) : fill(spans, count, *layout, 0, out);
}
