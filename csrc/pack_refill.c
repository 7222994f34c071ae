/* Filling packs anew from their rows in random order, without needing one pack more. */
#include "internal.h"

enum { BLOCK_PACKS = 128, SMALLER_BY = 8 };
/* A pack's last TRADED rows may each be traded for one of the next COMING. */
enum { TRADED = 16, COMING = 1024 };
/* A pack that leaves too much room is filled again, and every TRIES-th time so are some before it. A block is given up
 * once its rows have been shuffled SHUFFLES times over. */
enum { TRIES = 16, STEPS_BACK = 3, SHUFFLES = 8 };

typedef struct {
    int32_t length, row;
} item;

typedef struct {
    const int32_t *lengths;
    int64_t *indices, *offsets, capacity;
    item *items;
    uint64_t state;
} refilling;

static void swap(item *items, int64_t a, int64_t b) {
    item held = items[a];
    items[a] = items[b];
    items[b] = held;
}

/* Fills a pack from items[start], with at most `spare` rows, until it has no more room than `enough` or cannot
 * be made fuller. Returns where it ends, and lowers `room`. */
static int64_t fill_pack(item *items, int64_t start, int64_t count, int64_t spare, int64_t enough, int64_t *room) {
    int64_t end = start, last = start + spare;
    while (end < last && items[end].length <= *room) *room -= items[end++].length;
    for (int64_t next = end; *room > enough && next < least(count, end + COMING); next++) {
        int64_t length = items[next].length, gain = 0, best = -1;
        if (length <= *room && end < last) {
            *room -= length;
            swap(items, end++, next);
            continue;
        }
        for (int64_t i = most(start, end - TRADED); i < end; i++) {
            int64_t more = length - items[i].length;
            if (more > gain && more <= *room) gain = more, best = i;
        }
        /* A small gain would leave a room that few trades fit, so it waits until many rows have been tried. */
        if (best < 0 || (*room - gain > enough && next - end < least(count - end, COMING) / 2)) continue;
        *room -= gain;
        swap(items, best, next);
    }
    return end;
}

/* Whether the block's rows were got into as many packs again. If not, it is left as it was. */
static int refill_block(refilling *r, int64_t first, int64_t packs) {
    int64_t base = r->offsets[first], count = r->offsets[first + packs] - base;
    int64_t starts[BLOCK_PACKS + 1] = {0}, slack[BLOCK_PACKS + 1] = {packs * r->capacity};
    item *items = r->items;
    for (int64_t i = 0; i < count; i++) {
        item own = {r->lengths[r->indices[base + i]], (int32_t)r->indices[base + i]};
        items[i] = own;
        slack[0] -= own.length;
    }
    for (int64_t pack = 0, tries = 0, effort = SHUFFLES * count; pack < packs - 1;) {
        if (++tries % TRIES == 0) pack = most(pack - STEPS_BACK, 0);
        item *rest = items + starts[pack];
        if ((effort -= count - starts[pack]) < 0) return 0;
        for (int64_t i = 1; i < count - starts[pack]; i++) swap(rest, i, draw_below(&r->state, i + 1));
        for (; pack < packs - 1; pack++) {
            int64_t room = r->capacity, left = packs - pack, spare = count - starts[pack] - (left - 1);
            starts[pack + 1] = fill_pack(items, starts[pack], count, spare, slack[pack] / left, &room);
            if ((slack[pack + 1] = slack[pack] - room) < 0) break;
        }
    }
    for (int64_t i = 0; i < count; i++) r->indices[base + i] = items[i].row;
    for (int64_t pack = 1; pack < packs; pack++) r->offsets[first + pack] = base + starts[pack];
    return 1;
}

/* Fewer packs are likelier to come out even. */
static void refill(refilling *r, int64_t first, int64_t packs, int64_t block_packs) {
    int64_t blocks = (packs + block_packs - 1) / block_packs;
    for (int64_t block = 0; block < blocks; block++) {
        int64_t start = first + packs * block / blocks, size = first + packs * (block + 1) / blocks - start;
        if (size > 1 && !refill_block(r, start, size) && size > 2) refill(r, start, size, most(size / SMALLER_BY, 2));
    }
}

fb_status fb_refill_packs(const int32_t *lengths, int64_t rows, int64_t *indices, int64_t *offsets, int64_t packs,
                          int64_t capacity, uint64_t key) {
    for (int64_t pack = 0; pack < packs; pack++)
        if (offsets[pack] == offsets[pack + 1]) return fail(FB_BAD_OFFSETS, pack);
    for (int64_t i = offsets[0]; i < offsets[packs]; i++)
        if (outside(indices[i], rows)) return fail(FB_BAD_INDEX, i);
    /* Only as many pages are touched as the largest block needs. */
    refilling r = {lengths, indices, offsets, capacity, allocate(offsets[packs] - offsets[0], sizeof(item)), key};
    if (!r.items) return fail(FB_NO_MEMORY, 0);
    refill(&r, 0, packs, BLOCK_PACKS);
    free(r.items);
    return done();
}
