/* Pools: neighbouring batches that share their rows out anew in each epoch. */
#include "cost.h"

/* Past about this many batches, a row's mates are new enough. */
enum { USUAL_BATCHES = 16 };

FB_INLINE void find_pools(int64_t parts, const fb_widths *widest, const int64_t *offsets, int64_t max_tokens,
                          double price, uint64_t key, fb_pools *out) {
    out->count = out->groups = out->added = 0;
    for (int64_t first = 0, end; first < widest->rows; first = end) {
        double luck = 0.5 + (double)draw_below(&key, 1024) / 1024.0;
        int32_t joint[FB_MAX_PARTS], own[FB_MAX_PARTS];
        int64_t size = offsets[first + 1] - offsets[first], apart = 0, added = 0;
        reset(joint, parts);
        for (end = first; end < widest->rows && offsets[end + 1] - offsets[end] == size; end++) {
            reset(own, parts);
            apart += batch_cost(size, widen(own, widths_of(widest, end), parts));
            int64_t cost = batch_cost(size, widen(joint, widths_of(widest, end), parts));
            int64_t more = (end + 1 - first) * cost - apart;
            int is_large = (double)(end - first) >= luck * USUAL_BATCHES;
            int is_dear = more > added && (is_large || (double)more > luck * price);
            if (end > first && (cost > max_tokens || is_dear)) break;
            added = more;
        }
        out->added += added;
        out->groups++;
        /* Rows of one part that are equally wide have been shuffled already. */
        if (end - first == 1 || (parts == 1 && !added)) continue;
        out->bounds[2 * out->count] = first;
        out->bounds[2 * out->count++ + 1] = end;
    }
}

void fb_find_pools(const fb_widths *widest, const int64_t *offsets, int64_t max_tokens, double price, uint64_t key,
                   fb_pools *out) {
    WITH_PARTS(widest->parts, find_pools, widest, offsets, max_tokens, price, key, out);
}

void fb_stir_pools(int32_t *order, const int64_t *offsets, const fb_pools *pools, int64_t pinned, uint64_t key) {
    for (int64_t pool = 0; pool < pools->count; pool++) {
        int64_t first = pools->bounds[2 * pool], batches = pools->bounds[2 * pool + 1] - first;
        int64_t size = offsets[first + 1] - offsets[first], kept = least(pinned, size);
        int64_t rest[] = {batches * kept, batches * size};
        int32_t *rows = order + offsets[first];
        /* The pinned rows step to the front while the rest are shuffled. */
        for (int64_t i = 0; i < rest[0]; i++) swap_values(rows, i, i / kept * size + i % kept);
        fb_shuffle(rows, rest, 0, 1, fb_key(key, (uint64_t)pool), 1, rows);
        for (int64_t i = rest[0]; i--;) swap_values(rows, i, i / kept * size + i % kept);
    }
}
