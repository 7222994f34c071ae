#include "internal.h"

typedef struct {
    const int64_t *values;
    int64_t count, row;
} sequence;

static int64_t common(const sequence *a, const sequence *b) {
    int64_t end = least(a->count, b->count), i = 0;
    while (i < end && a->values[i] == b->values[i]) i++;
    return i;
}

static int by_values(const void *first, const void *second) {
    const sequence *a = first, *b = second;
    int64_t i = common(a, b);
    if (i < a->count && i < b->count) return a->values[i] < b->values[i] ? -1 : 1;
    if (a->count != b->count) return a->count < b->count ? -1 : 1;
    return (a->row > b->row) - (a->row < b->row);
}

fb_status fb_sort_prefixes(const int64_t *values, int64_t depth, const int64_t *starts, const int64_t *lengths,
                           int64_t rows, int64_t *order, int64_t *shared) {
    sequence *sorted = allocate(rows, sizeof *sorted);
    if (!sorted) return fail(FB_NO_MEMORY, 0);
    for (int64_t row = 0; row < rows; row++) {
        sequence one = {values + starts[row] * depth, lengths[row] * depth, row};
        sorted[row] = one;
    }
    qsort(sorted, (size_t)rows, sizeof *sorted, by_values);
    for (int64_t i = 0; i < rows; i++) {
        order[i] = sorted[i].row;
        shared[i] = i ? common(sorted + i - 1, sorted + i) / depth : 0;
    }
    free(sorted);
    return done();
}

void fb_index_tree(int64_t width, const int64_t *starts, const int64_t *lengths, const int64_t *order,
                   const int64_t *shared, int64_t rows, const fb_tree *out) {
    int64_t token = 0, key = 0, branch = 0;
    for (int64_t i = 0; i < rows; i++) {
        int64_t row = order[i], start = starts[row], length = lengths[row], *tokens = out->scatter + start;
        if (shared[i]) memcpy(tokens, out->scatter + starts[order[i - 1]], (size_t)shared[i] * sizeof *tokens);
        if (shared[i] < length) {
            out->cu_seqlens_q[branch] = token;
            out->cu_seqlens_k[branch++] = key;
            for (int64_t k = shared[i]; k < length; k++) out->gather[token] = start + k, tokens[k] = token++;
            memcpy(out->keys + key, tokens, (size_t)length * sizeof *tokens);
            key += length;
        }
        for (int64_t place = row * width; place < start; place++) out->scatter[place] = tokens[0];
        for (int64_t place = start + length; place < (row + 1) * width; place++) out->scatter[place] = tokens[length - 1];
    }
    out->cu_seqlens_q[branch] = token;
    out->cu_seqlens_k[branch] = key;
}
