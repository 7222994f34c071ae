#include "internal.h"

typedef struct {
    int64_t load, batch, next, end;
} filling;

static int lighter(const filling *a, const filling *b) {
    return a->load != b->load ? a->load < b->load : a->batch < b->batch;
}

static void sink(filling *heap, int64_t count) {
    for (int64_t at = 0, child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && lighter(heap + child + 1, heap + child);
        if (!lighter(heap + child, heap + at)) return;
        filling held = heap[at];
        heap[at] = heap[child];
        heap[child] = held;
    }
}

fb_status fb_balance(const int32_t *lengths, int64_t rows, int64_t *indices, const int64_t *offsets, int64_t batches) {
    int64_t count = offsets[batches] - offsets[0], open = 0;
    int64_t *keys = allocate(count, sizeof *keys);
    filling *heap = allocate(batches, sizeof *heap);
    fb_status status = keys && heap ? longest_first(lengths, rows, indices + offsets[0], count, keys)
                                    : fail(FB_NO_MEMORY, 0);
    if (status.code == FB_OK) {
        for (int64_t b = 0; b < batches; b++) {
            filling empty = {0, b, offsets[b], offsets[b + 1]};
            if (empty.next < empty.end) heap[open++] = empty;
        }
        for (int64_t i = 0; i < count; i++) {
            indices[heap->next++] = keys[i] & INT32_MAX;
            heap->load += keys[i] >> 32;
            if (heap->next == heap->end) *heap = heap[--open];
            sink(heap, open);
        }
    }
    free(keys);
    free(heap);
    return status;
}
