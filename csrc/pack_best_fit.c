/* Best-fit decreasing on the histogram: packs with the same contents are one group, filled at once. */
#include "internal.h"

enum { LEVELS = 6 };

/* `packs` packs that hold the contents of group `parent` and `copies` rows of `kind`.
 * `next` is another group with as much room. Group 0 is the empty pack, and ends each list. */
typedef struct {
    int32_t packs, parent, kind, copies, next;
} group;

/* Groups listed by room, under a 64-way tree of bits that says which lists are in use. */
typedef struct {
    group *groups;
    int32_t *first_with_room, count;
    uint64_t *bits[LEVELS];
} shelf;

static void shelve(shelf *s, int64_t room, int64_t packs, int32_t parent, int64_t kind, int64_t copies) {
    group added = {(int32_t)packs, parent, (int32_t)kind, (int32_t)copies, s->first_with_room[room]};
    s->groups[++s->count] = added;
    s->first_with_room[room] = s->count;
    for (int level = 0; level < LEVELS; level++, room >>= 6) s->bits[level][room >> 6] |= (uint64_t)1 << (room & 63);
}

static void unshelve(shelf *s, int64_t room) {
    s->first_with_room[room] = s->groups[s->first_with_room[room]].next;
    if (s->first_with_room[room]) return;
    for (int level = 0; level < LEVELS; level++, room >>= 6)
        if (s->bits[level][room >> 6] &= ~((uint64_t)1 << (room & 63))) break;
}

/* The least room of `needed` or more that some pack has, or -1. */
static int64_t tightest_room(const shelf *s, int64_t needed) {
    for (int level = 0; level < LEVELS; level++, needed = (needed >> 6) + 1) {
        uint64_t later = s->bits[level][needed >> 6] >> (needed & 63);
        if (!later) continue;
        needed += lowest_bit(later);
        while (level--) needed = needed * 64 + lowest_bit(s->bits[level][needed]);
        return needed;
    }
    return -1;
}

static void place_rows(shelf *s, const fb_histogram *histogram, int64_t kind) {
    int64_t length = histogram->lengths[kind];
    for (int64_t left = histogram->counts[kind]; left > 0;) {
        int64_t room = tightest_room(s, length);
        int32_t from = room < 0 ? 0 : s->first_with_room[room];
        if (!from) room = histogram->capacity;
        /* A pack that takes a row becomes the tightest fit for the next, so it takes all it can. */
        int64_t copies = least(room / length, left), packs = left / copies;
        if (from) {
            packs = least(packs, s->groups[from].packs);
            s->groups[from].packs -= (int32_t)packs;
            if (!s->groups[from].packs) unshelve(s, room);
        }
        shelve(s, room - copies * length, packs, from, kind, copies);
        left -= packs * copies;
    }
}

fb_status fb_pack_best_fit(fb_histogram *histogram, fb_patterns *out) {
    int64_t rows = 0;
    for (int64_t kind = 0; kind < histogram->kinds; kind++) rows += histogram->counts[kind];
    /* Each new group places a row at least. Pages that stay unused are never touched. */
    shelf s = {allocate(rows, sizeof(group)), allocate(histogram->capacity, sizeof(int32_t)), 0, {NULL}};
    int enough = s.groups && s.first_with_room;
    for (int level = 0; level < LEVELS; level++) {
        s.bits[level] = allocate((histogram->capacity >> (6 * level + 6)) + 1, sizeof(uint64_t));
        enough = enough && s.bits[level];
    }
    for (int64_t kind = 0; enough && kind < histogram->kinds; kind++) place_rows(&s, histogram, kind);
    for (int64_t g = 1; g <= s.count; g++) {
        if (!s.groups[g].packs) continue;
        open_pattern(out);
        for (int64_t part = g; part; part = s.groups[part].parent)
            add_to_pattern(out, s.groups[part].kind, s.groups[part].copies);
        close_pattern(out, histogram, s.groups[g].packs);
    }
    for (int level = 0; level < LEVELS; level++) free(s.bits[level]);
    free(s.groups);
    free(s.first_with_room);
    return enough ? done() : fail(FB_NO_MEMORY, 0);
}
