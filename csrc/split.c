#include "cost.h"

/* Past FINE_CUT_CELLS, cutting for all ranks at once costs more time than it saves. */
enum { FINE_CUT_CELLS = 1 << 15, MAX_SWEEPS = 32 };

/* A step's rows, in the low halves of `keys`, and one way to share them: batch b is rows [cuts[b], cuts[b + 1]).
 * Rows of one part fall in width, and `widths` has theirs. */
typedef struct {
    const fb_widths *all;
    int64_t count, ranks, batches, max_cost;
    int64_t *keys, *widths, *cuts, *rank_of, *loads, *spare;
} sharing;

/* One layer of the table: cost[i] is the least cost of rows [i, n) in one batch more than `below`. */
typedef struct {
    const int64_t *widths, *reach, *below;
    int64_t stride, *cost;
    int32_t *next_cut;
} layer;

/* The best next cut never moves left as i grows, so the middle row's answer halves both searches. */
static void fill_layer(const layer *l, int64_t first, int64_t last, int64_t low, int64_t high) {
    if (first > last) return;
    int64_t i = (first + last) / 2, best = INT64_MAX, best_cut = low, width = l->widths[i * l->stride];
    for (int64_t j = most(low, i + 1), end = least(high, l->reach[i]); j <= end; j++) {
        int64_t cost = batch_cost(j - i, width) + l->below[j];
        if (cost < best) best = cost, best_cut = j;
    }
    l->cost[i] = best;
    l->next_cut[i] = (int32_t)best_cut;
    fill_layer(l, first, i - 1, low, best_cut);
    fill_layer(l, i + 1, last, best_cut, high);
}

/* The cheapest cut of every `stride`-th row into `pieces` batches; each is then shared out evenly as
 * `stride` batches. Returns 0 if memory runs out. */
static int cut_cheapest(sharing *s, int64_t stride) {
    int64_t n = s->count / stride, pieces = s->batches / stride;
    int64_t *reach = allocate(3 * (n + 1), sizeof *reach);
    int32_t *next_cut = allocate(pieces * n, sizeof *next_cut);
    int enough = reach && next_cut;
    if (enough) {
        int64_t *below = reach + n + 1, *cost = below + n + 1, low = n;
        for (int64_t i = 0; i < n; i++)
            reach[i] = s->widths[i * stride] ? i + rows_within(s->max_cost, s->widths[i * stride]) : n;
        for (int64_t k = 1; k <= pieces; k++) {
            /* k batches can hold the rows from `first` on, and need k rows at least. */
            int64_t first = low - 1;
            while (first > pieces - k && reach[first - 1] >= low) first--;
            layer l = {s->widths, reach, below, stride, cost, next_cut + (k - 1) * n};
            fill_layer(&l, first, k == pieces ? 0 : n - k, low, n - k + 1);
            low = first;
            cost = below;
            below = l.cost;
        }
        for (int64_t piece = 0, i = 0; piece < pieces; piece++) {
            int64_t j = next_cut[(pieces - 1 - piece) * n + i], size = (j == n ? s->count : j * stride) - i * stride;
            for (int64_t r = 0; r < stride; r++) s->cuts[piece * stride + r] = i * stride + size * r / stride;
            i = j;
        }
    }
    free(reach);
    free(next_cut);
    return enough;
}

static int64_t width_of(const sharing *s, int64_t start, int64_t end) {
    int32_t widest[FB_MAX_PARTS];
    int64_t width = 0;
    reset(widest, s->all->parts);
    for (int64_t i = start; i < end; i++)
        width = widen(widest, widths_of(s->all, s->keys[i] & INT32_MAX), s->all->parts);
    return width;
}

FB_INLINE int64_t cost_of(const sharing *s, int64_t b) {
    int64_t start = s->cuts[b], end = s->cuts[b + 1];
    return batch_cost(end - start, s->all->parts == 1 ? s->widths[start] : width_of(s, start, end));
}

/* Changes two ranks' loads if that lowers the sum of squared loads, which favours both less work
 * and even work. */
static int try_change(sharing *s, int64_t a, int64_t change_a, int64_t b, int64_t change_b) {
    double da = (double)change_a, db = (double)change_b;
    double gain = a == b ? da + db : da * (2.0 * (double)s->loads[a] + da) + db * (2.0 * (double)s->loads[b] + db);
    if (gain >= 0) return 0;
    s->loads[a] += change_a;
    s->loads[b] += change_b;
    return 1;
}

static int try_moving_cut(sharing *s, int64_t b, int64_t by) {
    int64_t cut = s->cuts[b] + by, before = cost_of(s, b - 1), after = cost_of(s, b);
    if (cut == s->cuts[b - 1] || cut == s->cuts[b + 1]) return 0;
    s->cuts[b] = cut;
    if (most(cost_of(s, b - 1), cost_of(s, b)) <= s->max_cost &&
        try_change(s, s->rank_of[b - 1], cost_of(s, b - 1) - before, s->rank_of[b], cost_of(s, b) - after))
        return 1;
    s->cuts[b] -= by;
    return 0;
}

static int64_t slowest_rank(const sharing *s) {
    int64_t slowest = 0;
    for (int64_t r = 1; r < s->ranks; r++) slowest = s->loads[r] > s->loads[slowest] ? r : slowest;
    return slowest;
}

static int trade_with_slowest(sharing *s) {
    int traded = 0;
    int64_t slowest = slowest_rank(s);
    for (int64_t a = 0; a < s->batches; a++)
        for (int64_t b = 0; s->rank_of[a] == slowest && b < s->batches; b++) {
            int64_t change = cost_of(s, b) - cost_of(s, a);
            if (!try_change(s, slowest, change, s->rank_of[b], -change)) continue;
            s->rank_of[a] = s->rank_of[b];
            s->rank_of[b] = slowest;
            traded = 1;
        }
    return traded;
}

/* Deals the batches back and forth, improves on that, and returns the slowest rank's cost. */
static int64_t balance(sharing *s) {
    memset(s->loads, 0, (size_t)s->ranks * sizeof *s->loads);
    for (int64_t b = 0; b < s->batches; b++) {
        if (cost_of(s, b) > s->max_cost) return INT64_MAX;
        s->rank_of[b] = b / s->ranks % 2 ? s->ranks - 1 - b % s->ranks : b % s->ranks;
        s->loads[s->rank_of[b]] += cost_of(s, b);
    }
    for (int sweep = 0, improved = s->ranks > 1; improved && sweep < MAX_SWEEPS; sweep++) {
        improved = trade_with_slowest(s);
        for (int64_t b = 1; b < s->batches; b++)
            while (try_moving_cut(s, b, 1) || try_moving_cut(s, b, -1)) improved = 1;
    }
    return s->loads[slowest_rank(s)];
}

static void write_step(const sharing *s, int64_t *step, int64_t *sizes) {
    int64_t *dealt = s->loads, *batch_at = s->spare;
    memset(dealt, 0, (size_t)s->ranks * sizeof *dealt);
    for (int64_t b = 0; b < s->batches; b++) batch_at[dealt[s->rank_of[b]]++ * s->ranks + s->rank_of[b]] = b;
    for (int64_t place = 0; place < s->batches; place++) {
        int64_t b = batch_at[place];
        sizes[place] = s->cuts[b + 1] - s->cuts[b];
        for (int64_t i = s->cuts[b]; i < s->cuts[b + 1]; i++) *step++ = s->keys[i] & INT32_MAX;
    }
}

/* Writes the step, and lowers `best`, if some cut into `s->batches` gives the slowest rank less than that. */
static fb_status split_into(sharing *s, int64_t *best, int64_t *step, int64_t *sizes) {
    /* Three starts: the cheapest cut, one that all ranks can share alike, and equal sizes, which always fit.
     * On one rank the first is the answer. */
    s->cuts[0] = 0;
    s->cuts[s->batches] = s->count;
    for (int start = 0; start < (s->ranks > 1 ? 3 : 1); start++) {
        if (start == 0 && s->ranks > 1 && s->batches * s->count > FINE_CUT_CELLS) continue;
        if (start == 2)
            for (int64_t b = 0; b < s->batches; b++) s->cuts[b] = s->count * b / s->batches;
        else if (s->all->parts > 1)
            fb_bisect(s->all, s->keys, s->count, s->batches, s->max_cost, start, s->widths, s->cuts);
        else if (!cut_cheapest(s, start ? s->ranks : 1))
            return fail(FB_NO_MEMORY, 0);
        int64_t cost = balance(s);
        if (cost < *best) {
            *best = cost;
            write_step(s, step, sizes);
        }
    }
    return done();
}

static fb_status read_step(sharing *s, const int64_t *step) {
    if (s->all->parts == 1) {
        fb_status status = longest_first(s->all->values, s->all->rows, step, s->count, s->keys);
        for (int64_t i = 0; i < s->count; i++) s->widths[i] = s->keys[i] >> 32;
        return status;
    }
    for (int64_t i = 0; i < s->count; i++)
        if (outside(s->keys[i] = step[i], s->all->rows)) return fail(FB_BAD_INDEX, i);
    return done();
}

fb_status fb_split(const fb_widths *widths, int64_t *step, int64_t count, const fb_pieces *wanted, int64_t ranks,
                   int64_t batch_size, int64_t *sizes, int64_t *pieces) {
    int64_t fewest = wanted->fewest * ranks, room = wanted->most * ranks + 1, best = INT64_MAX;
    if (room - 1 > count || (count - 1) / fewest >= batch_size) return fail(FB_BAD_LENGTH, 0);
    int64_t *keys = allocate(2 * count + 4 * room, sizeof *keys);
    if (!keys) return fail(FB_NO_MEMORY, 0);
    int64_t *cuts = keys + 2 * count;
    sharing s = {widths, count, ranks, 0, 0, keys, keys + count, cuts, cuts + room, cuts + 2 * room, cuts + 3 * room};
    fb_status status = read_step(&s, step);
    if (status.code == FB_OK) s.max_cost = batch_cost(least(batch_size, count), width_of(&s, 0, count));
    /* Each further piece saves less than the one before, so the first that does not pay ends the search. */
    for (s.batches = fewest; status.code == FB_OK && s.batches < room; s.batches += ranks) {
        int64_t to_beat = best -= s.batches > fewest ? wanted->pass_cost : 0;
        status = split_into(&s, &best, step, sizes);
        if (best == to_beat) break;
        *pieces = s.batches / ranks;
    }
    free(keys);
    return status;
}
