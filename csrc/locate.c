#include "internal.h"

FB_INLINE int64_t offset_at(const void *offsets, int wide, int64_t i) {
    return wide ? ((const int64_t *)offsets)[i] : ((const int32_t *)offsets)[i];
}

fb_status fb_check_offsets(const void *offsets, int wide, int64_t count, int64_t limit) {
    int64_t start = offset_at(offsets, wide, 0);
    if (start < 0 || start > limit) return fail(FB_BAD_OFFSETS, 0);
    for (int64_t i = 0; i < count; i++) {
        int64_t end = offset_at(offsets, wide, i + 1);
        if (end < start || end > limit) return fail(FB_BAD_OFFSETS, i);
        start = end;
    }
    return done();
}

fb_status fb_locate(const fb_chunk *chunks, int64_t chunk_count, const int64_t *indices, int64_t count,
                    fb_span *spans) {
    int64_t rows = chunk_count ? chunks[chunk_count - 1].end_row : 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t row = indices[i];
        if (outside(row, rows)) return fail(FB_BAD_INDEX, i);
        const fb_chunk *chunk = chunks;
        for (int64_t left = chunk_count; left > 1; left -= left / 2)
            chunk += chunk[left / 2].first_row <= row ? left / 2 : 0;
        row -= chunk->first_row;
        int64_t start = chunk->offsets ? offset_at(chunk->offsets, chunk->wide_offsets, row) : row * chunk->stride;
        int64_t end = chunk->offsets ? offset_at(chunk->offsets, chunk->wide_offsets, row + 1) : start + chunk->stride;
        if (start < 0 || end < start || end > chunk->values.length) return fail(FB_BAD_OFFSETS, i);
        fb_span span = {(const char *)chunk->values.data + start * fb_type_size(chunk->values.type), end - start,
                        chunk->values.type};
        spans[i] = span;
        /* Rows of a large table are far apart: ask for all of them before the first is copied. */
        int64_t bytes = span.length * fb_type_size(span.type);
        for (int at = 0; at < PREFETCHED_BYTES; at += CACHE_LINE) FB_PREFETCH((const char *)span.data + least(at, bytes));
    }
    return done();
}

void fb_locate_lines(fb_span array, const int64_t *shape, const int64_t *padded_shape, int rank,
                     int64_t line_length, fb_span *lines) {
    if (rank == 0) {
        lines->data = array.data, lines->length = line_length, lines->type = array.type;
        return;
    }
    int64_t inner_lines = 1, inner_values = line_length;
    for (int axis = 1; axis < rank; axis++) inner_lines *= padded_shape[axis], inner_values *= shape[axis];
    for (int64_t i = 0; i < padded_shape[0]; i++) {
        int present = i < shape[0] && inner_values > 0;
        fb_locate_lines(array, shape + 1, padded_shape + 1, rank - 1, present ? line_length : 0, lines + i * inner_lines);
        if (present) array.data = (const char *)array.data + inner_values * fb_type_size(array.type);
    }
}
