#include "internal.h"

/* How many of the 2^53 equally likely draws have that probability. */
static uint64_t threshold(double probability) { return (uint64_t)(probability * 9007199254740992.0); }

fb_status fb_mask(int64_t *ids, const int64_t *offsets, int64_t rows, const uint8_t *marks,
                  const fb_masking *masking, uint64_t key, int64_t *labels) {
    /* One draw settles a word's fate: masked below the first bound, then randomized, then only labelled. */
    uint64_t masked = threshold(masking->select * masking->replace), selected = threshold(masking->select);
    uint64_t randomized = threshold(masking->select * (masking->replace + masking->randomize));
    for (int64_t row = 0; row < rows; row++) {
        uint64_t fate = 0;
        int in_word = 0;
        for (int64_t i = offsets[row]; i < offsets[row + 1]; i++) {
            if (outside(ids[i], masking->vocabulary)) return fail(FB_BAD_INDEX, row);
            int traits = masking->traits[ids[i]] | (marks ? marks[i] : 0);
            labels[i] = masking->ignored_label;
            if (traits & FB_SPECIAL) {
                in_word = 0;
                continue;
            }
            if (!(in_word && traits & FB_CONTINUES_WORD)) fate = draw(&key) >> 11;
            in_word = traits & FB_OPEN_ENDED;
            if (fate >= selected) continue;
            labels[i] = ids[i];
            if (fate < masked) ids[i] = masking->mask_id;
            else if (fate < randomized) ids[i] = draw_below(&key, masking->vocabulary);
        }
    }
    return done();
}
