/* Takes the longest row left, fills its pack as fully as the other rows allow, and repeats that
 * pattern while they last. Long rows are tried first, which saves the short ones for later packs. */
#include "internal.h"

/* Adds one row to the subset sums in `sums`, noting its kind for each new one. Returns how many are new. */
static int64_t add_row(uint64_t *sums, int32_t *last_kind, int64_t room, int64_t length, int64_t kind) {
    int64_t words = length >> 6, bits = length & 63, added = 0;
    for (int64_t w = room >> 6; w >= words; w--) {
        uint64_t shifted = sums[w - words] << bits;
        if (bits && w > words) shifted |= sums[w - words - 1] >> (64 - bits);
        if (w == room >> 6) shifted &= UINT64_MAX >> (63 - (room & 63));
        for (uint64_t fresh = shifted & ~sums[w]; fresh; fresh &= fresh - 1, added++)
            last_kind[w * 64 + lowest_bit(fresh)] = (int32_t)kind;
        sums[w] |= shifted;
    }
    return added;
}

static int reached(const uint64_t *sums, int64_t sum) { return (int)(sums[sum >> 6] >> (sum & 63) & 1); }

static void pack_longest(fb_histogram *histogram, int64_t longest, uint64_t *sums, int32_t *last_kind,
                         int64_t *effort, fb_patterns *out) {
    int64_t room = histogram->capacity - histogram->lengths[longest], words = (room >> 6) + 1;
    memset(sums, 0, (size_t)words * sizeof *sums);
    sums[0] = 1;
    for (int64_t kind = longest; kind < histogram->kinds && !reached(sums, room); kind++, --*effort) {
        int64_t length = histogram->lengths[kind], added = length <= room;
        for (int64_t left = histogram->counts[kind] - (kind == longest); left && added && !reached(sums, room); left--) {
            added = add_row(sums, last_kind, room, length, kind);
            if ((*effort -= words + added) < 0) return;
        }
    }
    int64_t sum = room, copies_of_longest = 1;
    while (!reached(sums, sum)) sum--;
    *effort -= words + room - sum;
    open_pattern(out);
    /* Walking back meets equal kinds one after another, and the longest last. */
    while (sum) {
        int64_t kind = last_kind[sum], copies = 0;
        for (; sum && last_kind[sum] == kind; copies++) sum -= histogram->lengths[kind];
        if (kind == longest) copies_of_longest += copies;
        else add_to_pattern(out, kind, copies);
    }
    add_to_pattern(out, longest, copies_of_longest);
    close_pattern(out, histogram, INT32_MAX);
}

fb_status fb_pack_least_slack(fb_histogram *histogram, int64_t effort, fb_patterns *out) {
    uint64_t *sums = allocate(histogram->capacity >> 6, sizeof *sums);
    int32_t *last_kind = allocate(histogram->capacity, sizeof *last_kind);
    int enough = sums && last_kind;
    for (int64_t longest = 0; enough && longest < histogram->kinds; longest++)
        while (histogram->counts[longest] && effort > 0) pack_longest(histogram, longest, sums, last_kind, &effort, out);
    free(sums);
    free(last_kind);
    return enough ? done() : fail(FB_NO_MEMORY, 0);
}
