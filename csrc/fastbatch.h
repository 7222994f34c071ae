/* The kernels' contracts.
 *
 * Callers own every output. Kernels keep no state, so any number may run at once.
 * Lengths and the row numbers inside a plan are 32-bit, which halves the memory that sorting
 * moves; sizes and offsets are 64-bit. An `offsets` array with `count` segments has count + 1
 * entries, and has passed fb_check_offsets unless a contract says otherwise.
 */
#ifndef FASTBATCH_H
#define FASTBATCH_H

#include <stdint.h>

typedef enum { FB_OK, FB_NO_MEMORY, FB_BAD_INDEX, FB_BAD_OFFSETS, FB_BAD_LENGTH, FB_BAD_TYPE, FB_OVERFLOW } fb_code;

/* `row` is the position, in the kernel's input, at which it failed. */
typedef struct {
    fb_code code;
    int64_t row;
} fb_status;

#define FB_MAX_PARTS 32

/* What each of a row's parts costs alone, row after row. None is negative, and the parts' greatest add up to at
 * most INT32_MAX. */
typedef struct {
    const int32_t *values;
    int64_t rows, parts;
} fb_widths;

/* ---- rng.c: the streams are pinned by tests/golden; changing one needs a new plan version ---- */

/* The key of the stream that `word` names within the stream `key`. */
uint64_t fb_key(uint64_t key, uint64_t word);

/* Copies segments [first, last) to `out`, each shuffled by a stream of its own.
 * `source` may be `out` itself; NULL stands for 0, 1, 2, ...
 * `quick` takes two places from each draw while they are small, with a bias below 2^-14. */
void fb_shuffle(const int32_t *source, const int64_t *offsets, int64_t first, int64_t last, uint64_t key, int quick,
                int32_t *out);

/* Entry `index` of a random permutation of [0, size), in constant time and memory. */
int64_t fb_permuted(int64_t index, int64_t size, uint64_t key);

/* ---- sort.c ---- */

/* Copies values [first, last) to 32 bits. None may be negative or too large. */
fb_status fb_narrow(const int64_t *values, int64_t first, int64_t last, int32_t *out);

/* A digit of (longest - length). Stable passes from the lowest digit up sort by falling length. */
typedef struct {
    int32_t longest;
    uint32_t shift, mask;
} fb_digit;

/* The two halves of a pass over rows from[first, last), so that threads can share it. A NULL `from`
 * stands for 0, 1, 2, ... Each row is counted under its digit, then placed at that digit's cursor. */
void fb_count_digits(const int32_t *lengths, const int32_t *from, int64_t first, int64_t last, fb_digit digit,
                     int64_t *counts);
void fb_place_by_digit(const int32_t *lengths, const int32_t *from, int64_t first, int64_t last, fb_digit digit,
                       int64_t *cursors, int32_t *to);

/* Offsets of the runs of equal length in a sorted `order`; there is room for `room` runs. */
fb_status fb_find_runs(const int32_t *lengths, const int32_t *order, int64_t rows, int64_t room, int64_t *offsets,
                       int64_t *count);

/* ---- cut.c: `order` holds `count` numbers of rows of `widths`, by falling width ---- */

/* The fewest batches with at most `max_rows` rows and rows x width <= max_tokens; a wider row goes
 * alone. Up to `alike` batches in a row keep one size, so that they can be pooled, though the later ones
 * have room for a few rows more. With NULL `offsets`, only counts them. */
fb_status fb_cut(const int32_t *widths, int64_t rows, const int32_t *order, int64_t count, int64_t max_rows,
                 int64_t max_tokens, int64_t alike, int64_t *offsets, int64_t *batches);

/* For plans of version 1. Trades a row of like width across each cut, within max_tokens, so that batches
 * differ between epochs even where no two lengths are equal. Each batch still starts with its widest row. */
fb_status fb_blur_cuts(const int32_t *widths, int64_t rows, int32_t *order, const int64_t *offsets, int64_t batches,
                       int64_t max_tokens, uint64_t key);

/* Copies batch chosen[i] to out + out_offsets[i], for i in [first, last). Callers check `chosen`. */
void fb_gather(const int32_t *order, const int64_t *offsets, const int64_t *chosen, const int64_t *out_offsets,
               int64_t first, int64_t last, int64_t *out);

/* ---- tile.c, cut_parts.c ---- */

/* Rows in some order, with their widths in that order, so that passes over them read memory in turn. */
typedef struct {
    int32_t *order, *widths;
    int64_t count, parts;
} fb_lineup;

/* Copies the widths of the rows in `out->order`, which the caller has checked. */
void fb_line_up(const fb_widths *widths, const fb_lineup *out);

/* Takes the rows from `first` on by falling width of their first part. Cuts them into strips, sorts each by the next
 * part, and so on, so that batches within these limits have little padding in every part. The key moves the strips'
 * edges. Rows that are equal in all parts keep their order, and which of them comes first changes nothing else. */
fb_status fb_tile(const fb_lineup *rows, int64_t first, int64_t max_rows, int64_t max_tokens, uint64_t key);

/* Cuts where the next row would pass a limit, and returns the number of batches. A row that passes it alone goes alone.
 * `offsets` has room for count + 1. With `full`, rows move so that each batch but the last has as many as its width
 * allows, if that is as many as there are parts, and its first `parts` rows make that width. */
int64_t fb_cut_parts(const fb_lineup *rows, int64_t max_rows, int64_t max_tokens, int full, int64_t *offsets);

/* Each part's greatest width in each batch. */
void fb_find_widest(const fb_lineup *rows, const int64_t *offsets, int64_t batches, int32_t *widest);

/* ---- pool.c ---- */

/* The batches fall into `groups`, of which `count` need shuffling. Those are batches [bounds[2i], bounds[2i + 1]), and
 * add at most `added` padding. `bounds` has room for an entry a batch. */
typedef struct {
    int64_t *bounds, count, groups, added;
} fb_pools;

/* Joins neighbouring batches of one size into pools, any rows of which make a batch within max_tokens. A pool grows
 * until it is large or may add about `price` of padding. `widest` has a row for each batch. */
void fb_find_pools(const fb_widths *widest, const int64_t *offsets, int64_t max_tokens, double price, uint64_t key,
                   fb_pools *out);

/* Shuffles the rows of each of those pools, but for the first `pinned` of each batch. */
void fb_stir_pools(int32_t *order, const int64_t *offsets, const fb_pools *pools, int64_t pinned, uint64_t key);

/* ---- split.c ---- */

/* How many batches a rank may get. Each past the fewest must save more than `pass_cost`. */
typedef struct {
    int64_t fewest, most, pass_cost;
} fb_pieces;

/* Regroups one step's `count` rows, in place, into pieces x ranks non-empty batches in dealing order,
 * and writes their sizes. No batch costs more than `batch_size` rows as wide as the step. For one part on
 * one rank the padded cost is the least possible; otherwise the slowest rank's is the least that a search
 * finds. Needs most x ranks <= count <= fewest x ranks x batch_size. */
fb_status fb_split(const fb_widths *widths, int64_t *step, int64_t count, const fb_pieces *wanted, int64_t ranks,
                   int64_t batch_size, int64_t *sizes, int64_t *pieces);

/* ---- balance.c ---- */

/* Deals the rows of `batches` neighbouring batches anew, in place, so that their sums of lengths are
 * alike: the longest row left goes to the lightest batch that has room. Each batch keeps its size. */
fb_status fb_balance(const int32_t *lengths, int64_t rows, int64_t *indices, const int64_t *offsets, int64_t batches);

/* ---- rows.c: a padded batch without its padding ----
 *
 * A *place* is row x width + column in the padded batch. The *line* has each row's tokens, end to end.
 * The *slots* are groups of rows, each padded on the right to its own longest, end to end. */

/* What is kept of the padding on a row's left: nothing, column 0, or all of it. */
typedef enum { FB_KEEP_NONE, FB_KEEP_FIRST, FB_KEEP_LEFT } fb_lead;

/* Columns [start, start + length) of a row, of which the first is read from `first_column`. The mask has `real`. */
typedef struct {
    int64_t row, start, length, first_column, real;
} fb_row;

/* A group costs `group`, and each of its slots `slot` + `pair` x the group's width. */
typedef struct {
    double group, slot, pair;
} fb_group_cost;

/* `tokens` of its rows x width slots are in the line, and the mask has `real` of those. */
typedef struct {
    int64_t rows, width, tokens, real;
} fb_group;

typedef struct {
    int64_t *order;       /* For each row of the line, its row in the batch. */
    int64_t *cu_seqlens;  /* For each row of the line, its first token; and then the number of tokens. */
    int64_t *gather;      /* For each token, its place. */
    int64_t *scatter;     /* For each place, its token. A place that is left out has the nearest of its row. */
    int64_t *token_slots; /* For each token, its slot. */
    int64_t *slot_tokens; /* For each slot, its token. A slot past its row's end has the row's last. */
    int64_t *slot_places; /* For each slot, its place. A slot past its row's end has a padded place of that row. */
} fb_indices;

/* Each row from its first real token to its last, or with `keeps_next` to the pad after that. */
void fb_find_rows(const uint8_t *mask, int64_t rows, int64_t width, fb_lead lead, int keeps_next, fb_row *found);

/* Writes the cheapest groups, at most `rows` of them, widest first, and puts `found` in their order.
 * Within a group, rows keep the order that they have in the batch. */
fb_status fb_group_rows(fb_row *found, int64_t rows, fb_group_cost cost, fb_group *groups, int64_t *count);

/* Takes what the two above gave for a batch this wide. No row may be empty.
 * With NULL for `token_slots`, the three arrays of slots are not written. */
void fb_index_rows(int64_t width, const fb_row *found, const fb_group *groups, int64_t count, const fb_indices *out);

/* ---- prefixes.c: rows that begin alike ----
 *
 * Once rows are sorted by their tokens, a row shares no more with any earlier one than with the one just before.
 * Its other tokens are its own. A row that has any is a *branch*. */

typedef struct {
    int64_t *cu_seqlens_q; /* For each branch, its first own token; and then the number of tokens. */
    int64_t *cu_seqlens_k; /* For each branch, its first key; and then the number of keys. */
    int64_t *gather;       /* For each token, its place in the row that owns it. */
    int64_t *scatter;      /* For each place, its token. A padded place has the nearest of its row. */
    int64_t *keys;         /* For each key, its token. A branch's keys are its whole row. */
} fb_tree;

/* Row r has the tokens [starts[r], starts[r] + lengths[r]), each of `depth` values. `shared[i]` counts those that
 * row order[i] shares with the one before. A row comes before any that goes on from it. */
fb_status fb_sort_prefixes(const int64_t *values, int64_t depth, const int64_t *starts, const int64_t *lengths,
                           int64_t rows, int64_t *order, int64_t *shared);

/* Takes the same, where `starts` are places of a batch this wide. No row may be empty. */
void fb_index_tree(int64_t width, const int64_t *starts, const int64_t *lengths, const int64_t *order,
                   const int64_t *shared, int64_t rows, const fb_tree *out);

/* ---- pack_*.c ---- */

/* `counts[k]` rows have length `lengths[k]`. Lengths fall strictly, within [1, capacity]. */
typedef struct {
    const int32_t *lengths;
    int64_t *counts;
    int64_t kinds, capacity;
} fb_histogram;

/* Pattern p is used for repeats[p] packs. For e in [offsets[p], offsets[p + 1]) it holds copies[e]
 * rows of length number kinds[e]. Each array has room for one entry more than there are rows. */
typedef struct {
    int64_t *offsets;
    int32_t *repeats, *kinds, *copies;
    int64_t count;
} fb_patterns;

/* Each packer appends patterns and takes their rows off the histogram. Best-fit decreasing packs
 * every row; the others stop after about `effort` operations and may leave rows. */
fb_status fb_pack_best_fit(fb_histogram *histogram, fb_patterns *out);
fb_status fb_pack_least_slack(fb_histogram *histogram, int64_t effort, fb_patterns *out);
fb_status fb_pack_relaxed(fb_histogram *histogram, int64_t effort, fb_patterns *out);

/* Fills pack i by pattern pattern_of[i], taking rows of kind k from order[cursors[k]++].
 * The patterns must use up exactly the rows of each kind. */
void fb_deal_packs(const fb_patterns *patterns, const int32_t *pattern_of, int64_t packs, const int32_t *order,
                   int64_t *cursors, int64_t *indices, int64_t *offsets);

/* Trades rows that are neighbours in `order` between packs that have room for the difference. */
fb_status fb_trade_rows(const int32_t *lengths, int64_t rows, const int32_t *order, int64_t *indices,
                        const int64_t *offsets, int64_t packs, int64_t capacity, uint64_t key);

/* Deals the rows of neighbouring packs, none of them empty, among those packs anew, in random order. Packs for
 * which it finds no other way stay as they are. */
fb_status fb_refill_packs(const int32_t *lengths, int64_t rows, int64_t *indices, int64_t *offsets, int64_t packs,
                          int64_t capacity, uint64_t key);

/* ---- mix.c ---- */

#define FB_MAX_MIXTURE ((int64_t)1 << 40)

/* The source, and its row, at each position of an even interleaving. Source s has sizes[s] rows and
 * is drawn from draws[s + 1] - draws[s] times, at most FB_MAX_MIXTURE in all. */
fb_status fb_mix(const int64_t *draws, const int64_t *sizes, int64_t sources, uint64_t key, const int64_t *positions,
                 int64_t count, int64_t *source_of, int64_t *row_of);

/* ---- locate.c ---- */

typedef enum {
    FB_BOOL, FB_I8, FB_U8, FB_I16, FB_U16, FB_I32, FB_U32, FB_I64, FB_U64, FB_F16, FB_BF16, FB_F32, FB_F64
} fb_type;

/* `length` aligned values. */
typedef struct {
    const void *data;
    int64_t length;
    fb_type type;
} fb_span;

/* Rows [first_row, end_row) of a column. Without offsets, each has `stride` values. */
typedef struct {
    fb_span values;
    const void *offsets;
    int wide_offsets;
    int64_t stride, first_row, end_row;
} fb_chunk;

static inline int64_t fb_type_size(fb_type type) {
    static const int8_t sizes[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8};
    return sizes[type];
}

/* Whether `count` + 1 offsets rise, or stay, within [0, limit]. */
fb_status fb_check_offsets(const void *offsets, int wide, int64_t count, int64_t limit);

/* Where the chosen rows are. Indices and offsets are checked here, on every call. */
fb_status fb_locate(const fb_chunk *chunks, int64_t chunk_count, const int64_t *indices, int64_t count,
                    fb_span *spans);

/* The lines of a C-ordered array that is placed in the corner of a larger one. Both shapes give the
 * `rank` axes outside a line; the array's lines have `line_length` values, and the others none. */
void fb_locate_lines(fb_span array, const int64_t *shape, const int64_t *padded_shape, int rank,
                     int64_t line_length, fb_span *lines);

/* ---- fill.c ---- */

typedef enum { FB_VALUES, FB_ONES, FB_POSITIONS } fb_content;

/* Span i gets a slot of `slots[i]` values, or of `width` without `slots`. `pad` holds the bits of the
 * pad value. Ones and positions, which count from `first_position`, are written as FB_I64 only. */
typedef struct {
    int64_t width;
    const int64_t *slots;
    int64_t pad, first_position;
    fb_content content;
    fb_type type;
    int left;
} fb_layout;

int fb_has_avx2(void);

/* Writes the slots one after another. Any type copies to itself, integers widen to FB_I64, and all
 * but the 16-bit floats convert to FB_F32. */
fb_status fb_fill(const fb_span *spans, int64_t count, const fb_layout *layout, int avx2, void *out);

/* ---- mask.c ---- */

enum { FB_SPECIAL = 1, FB_CONTINUES_WORD = 2, FB_OPEN_ENDED = 4 };

/* `traits` has the flags above for each id. A token joins the word before it if it continues a word
 * and the last token was open-ended. `select` of the words get labels; of those, `replace` become
 * `mask_id` and `randomize` become random ids. */
typedef struct {
    const uint8_t *traits;
    int64_t vocabulary, mask_id, ignored_label;
    double select, replace, randomize;
} fb_masking;

/* Masks `ids` in place. `marks`, which may be NULL, has further flags for each token. */
fb_status fb_mask(int64_t *ids, const int64_t *offsets, int64_t rows, const uint8_t *marks,
                  const fb_masking *masking, uint64_t key, int64_t *labels);

#endif
