from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t


cdef extern from "fastbatch.h" nogil:
    ctypedef enum fb_code:
        FB_OK, FB_NO_MEMORY, FB_BAD_INDEX, FB_BAD_OFFSETS, FB_BAD_LENGTH, FB_BAD_TYPE, FB_OVERFLOW
    ctypedef enum fb_type:
        FB_BOOL, FB_I8, FB_U8, FB_I16, FB_U16, FB_I32, FB_U32, FB_I64, FB_U64, FB_F16, FB_BF16, FB_F32, FB_F64
    ctypedef enum fb_content:
        FB_VALUES, FB_ONES, FB_POSITIONS
    ctypedef enum fb_lead:
        FB_KEEP_NONE, FB_KEEP_FIRST, FB_KEEP_LEFT
    enum:
        FB_SPECIAL, FB_CONTINUES_WORD, FB_OPEN_ENDED
    const int64_t FB_MAX_MIXTURE, FB_MAX_PARTS

    ctypedef struct fb_status:
        fb_code code
        int64_t row
    ctypedef struct fb_widths:
        const int32_t *values
        int64_t rows, parts
    ctypedef struct fb_lineup:
        int32_t *order
        int32_t *widths
        int64_t count, parts

    ctypedef struct fb_pools:
        int64_t *bounds
        int64_t count, groups, added
    ctypedef struct fb_pieces:
        int64_t fewest, most, pass_cost
    ctypedef struct fb_digit:
        int32_t longest
        uint32_t shift, mask
    ctypedef struct fb_row:
        int64_t row, start, length, first_column, real
    ctypedef struct fb_group_cost:
        double group, slot, pair
    ctypedef struct fb_group:
        int64_t rows, width, tokens, real
    ctypedef struct fb_indices:
        int64_t *order
        int64_t *cu_seqlens
        int64_t *gather
        int64_t *scatter
        int64_t *token_slots
        int64_t *slot_tokens
        int64_t *slot_places
    ctypedef struct fb_tree:
        int64_t *cu_seqlens_q
        int64_t *cu_seqlens_k
        int64_t *gather
        int64_t *scatter
        int64_t *keys
    ctypedef struct fb_histogram:
        const int32_t *lengths
        int64_t *counts
        int64_t kinds, capacity
    ctypedef struct fb_patterns:
        int64_t *offsets
        int32_t *repeats
        int32_t *kinds
        int32_t *copies
        int64_t count
    ctypedef struct fb_span:
        const void *data
        int64_t length
        fb_type type
    ctypedef struct fb_chunk:
        fb_span values
        const void *offsets
        int wide_offsets
        int64_t stride, first_row, end_row
    ctypedef struct fb_layout:
        int64_t width
        const int64_t *slots
        int64_t pad, first_position
        fb_content content
        fb_type type
        int left
    ctypedef struct fb_masking:
        const uint8_t *traits
        int64_t vocabulary, mask_id, ignored_label
        double select, replace, randomize

    uint64_t fb_key(uint64_t, uint64_t)
    void fb_shuffle(const int32_t *, const int64_t *, int64_t, int64_t, uint64_t, int, int32_t *)
    int64_t fb_permuted(int64_t, int64_t, uint64_t)
    fb_status fb_narrow(const int64_t *, int64_t, int64_t, int32_t *)
    void fb_count_digits(const int32_t *, const int32_t *, int64_t, int64_t, fb_digit, int64_t *)
    void fb_place_by_digit(const int32_t *, const int32_t *, int64_t, int64_t, fb_digit, int64_t *, int32_t *)
    fb_status fb_find_runs(const int32_t *, const int32_t *, int64_t, int64_t, int64_t *, int64_t *)
    fb_status fb_cut(const int32_t *, int64_t, const int32_t *, int64_t, int64_t, int64_t, int64_t, int64_t *, int64_t *)
    fb_status fb_blur_cuts(const int32_t *, int64_t, int32_t *, const int64_t *, int64_t, int64_t, uint64_t)
    void fb_gather(const int32_t *, const int64_t *, const int64_t *, const int64_t *, int64_t, int64_t, int64_t *)
    void fb_line_up(const fb_widths *, const fb_lineup *)
    fb_status fb_tile(const fb_lineup *, int64_t, int64_t, int64_t, uint64_t)
    int64_t fb_cut_parts(const fb_lineup *, int64_t, int64_t, int, int64_t *)
    void fb_find_widest(const fb_lineup *, const int64_t *, int64_t, int32_t *)
    void fb_find_pools(const fb_widths *, const int64_t *, int64_t, double, uint64_t, fb_pools *)
    void fb_stir_pools(int32_t *, const int64_t *, const fb_pools *, int64_t, uint64_t)
    fb_status fb_split(const fb_widths *, int64_t *, int64_t, const fb_pieces *, int64_t, int64_t, int64_t *, int64_t *)
    fb_status fb_balance(const int32_t *, int64_t, int64_t *, const int64_t *, int64_t)
    void fb_find_rows(const uint8_t *, int64_t, int64_t, fb_lead, int, fb_row *)
    fb_status fb_group_rows(fb_row *, int64_t, fb_group_cost, fb_group *, int64_t *)
    void fb_index_rows(int64_t, const fb_row *, const fb_group *, int64_t, const fb_indices *)
    fb_status fb_sort_prefixes(const int64_t *, int64_t, const int64_t *, const int64_t *, int64_t, int64_t *, int64_t *)
    void fb_index_tree(int64_t, const int64_t *, const int64_t *, const int64_t *, const int64_t *, int64_t, const fb_tree *)
    fb_status fb_pack_best_fit(fb_histogram *, fb_patterns *)
    fb_status fb_pack_least_slack(fb_histogram *, int64_t, fb_patterns *)
    fb_status fb_pack_relaxed(fb_histogram *, int64_t, fb_patterns *)
    void fb_deal_packs(const fb_patterns *, const int32_t *, int64_t, const int32_t *, int64_t *, int64_t *, int64_t *)
    fb_status fb_trade_rows(
        const int32_t *, int64_t, const int32_t *, int64_t *, const int64_t *, int64_t, int64_t, uint64_t
    )
    fb_status fb_refill_packs(const int32_t *, int64_t, int64_t *, int64_t *, int64_t, int64_t, uint64_t)
    fb_status fb_mix(const int64_t *, const int64_t *, int64_t, uint64_t, const int64_t *, int64_t, int64_t *, int64_t *)
    int64_t fb_type_size(fb_type)
    fb_status fb_check_offsets(const void *, int, int64_t, int64_t)
    fb_status fb_locate(const fb_chunk *, int64_t, const int64_t *, int64_t, fb_span *)
    void fb_locate_lines(fb_span, const int64_t *, const int64_t *, int, int64_t, fb_span *)
    int fb_has_avx2()
    fb_status fb_fill(const fb_span *, int64_t, const fb_layout *, int, void *)
    fb_status fb_mask(int64_t *, const int64_t *, int64_t, const uint8_t *, const fb_masking *, uint64_t, int64_t *)
