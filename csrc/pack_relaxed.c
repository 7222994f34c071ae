/* Gilmore and Gomory's linear program for cutting stock (1961), rounded down.
 *
 * The revised simplex method keeps one pattern per length. Each turn, a knapsack over the lengths'
 * prices finds the pattern that saves the most. Every basis is a valid fractional packing, so
 * stopping early loses only quality. Rounding errors cannot lose a row: close_pattern counts them.
 * Only + - * / are used, in a fixed order, so that every machine arrives at the same packs.
 */
#include "internal.h"

static const double TINY = 1e-9, WORTHWHILE = 1e-5;

/* Pattern p, with basis[p * kinds + k] rows of kind k, is used uses[p] times.
 * `inverse` is the inverse of that matrix, a row per pattern. */
typedef struct {
    int64_t kinds;
    int32_t *basis, *entering, *last_kind;
    double *inverse, *uses, *prices, *direction, *worth;
} simplex;

/* Writes the pattern of greatest total price to `entering`, and returns that price. */
static double find_dearest_pattern(simplex *s, const fb_histogram *histogram, int64_t *effort) {
    int64_t capacity = histogram->capacity;
    for (int64_t c = 0; c <= capacity; c++) s->worth[c] = 0, s->last_kind[c] = -1;
    for (int64_t kind = s->kinds - 1; kind >= 0; kind--) {
        int64_t length = histogram->lengths[kind];
        double price = s->prices[kind];
        if (price <= s->worth[length] + TINY) continue; /* shorter rows fill that room as well */
        for (int64_t c = length; c <= capacity; c++) {
            double with = s->worth[c - length] + price;
            if (with > s->worth[c] + TINY) s->worth[c] = with, s->last_kind[c] = (int32_t)kind;
        }
        *effort -= 4 * (capacity - length);
    }
    *effort -= capacity + s->kinds;
    double total = 0;
    memset(s->entering, 0, (size_t)s->kinds * sizeof *s->entering);
    for (int64_t c = capacity; s->last_kind[c] >= 0; c -= histogram->lengths[s->last_kind[c]]) {
        s->entering[s->last_kind[c]]++;
        total += s->prices[s->last_kind[c]];
    }
    return total;
}

static void subtract(double *FB_RESTRICT from, const double *FB_RESTRICT row, double times, int64_t count) {
    for (int64_t i = 0; i < count; i++) from[i] -= times * row[i];
}

/* Brings `entering` into the basis, in place of the pattern that it first makes unneeded. */
static int pivot(simplex *s, double price, int64_t *effort) {
    int64_t n = s->kinds, leaving = -1;
    memset(s->direction, 0, (size_t)n * sizeof *s->direction);
    for (int64_t kind = 0; kind < n; kind++)
        for (int64_t p = 0; s->entering[kind] && p < n; p++) s->direction[p] += s->inverse[p * n + kind] * s->entering[kind];
    for (int64_t p = 0; p < n; p++)
        if (s->direction[p] > 1e-7 &&
            (leaving < 0 || s->uses[p] * s->direction[leaving] < s->uses[leaving] * s->direction[p]))
            leaving = p;
    if (leaving < 0) return 0;

    double *row = s->inverse + leaving * n;
    for (int64_t kind = 0; kind < n; kind++) row[kind] /= s->direction[leaving];
    s->uses[leaving] /= s->direction[leaving];
    for (int64_t p = 0; p < n; p++) {
        if (p == leaving || (s->direction[p] < TINY && s->direction[p] > -TINY)) continue;
        subtract(s->inverse + p * n, row, s->direction[p], n);
        s->uses[p] -= s->direction[p] * s->uses[leaving];
        if (s->uses[p] < 0) s->uses[p] = 0;
        *effort -= n;
    }
    subtract(s->prices, row, price - 1, n);
    memcpy(s->basis + leaving * n, s->entering, (size_t)n * sizeof *s->basis);
    *effort -= 16 * n;
    return 1;
}

static void solve(simplex *s, fb_histogram *histogram, int64_t effort, fb_patterns *out) {
    int64_t n = s->kinds, rows = 0;
    for (int64_t kind = 0; kind < n; kind++) {
        int32_t copies = (int32_t)(histogram->capacity / histogram->lengths[kind]);
        s->basis[kind * n + kind] = copies;
        s->inverse[kind * n + kind] = s->prices[kind] = 1.0 / copies;
        s->uses[kind] = (double)histogram->counts[kind] / copies;
        rows += histogram->counts[kind];
    }
    /* Small problems converge in a few turns per length; more than this would be cycling. */
    for (int64_t turn = 0; effort > 0 && turn < 50 * n; turn++) {
        double price = find_dearest_pattern(s, histogram, &effort);
        if (!(price > 1 + WORTHWHILE) || !pivot(s, price, &effort)) break;
    }
    for (int64_t p = 0; p < n; p++) {
        int fits = s->uses[p] + WORTHWHILE >= 1 && s->uses[p] <= (double)rows;
        for (int64_t kind = 0; kind < n; kind++) fits = fits && s->basis[p * n + kind] <= histogram->counts[kind];
        if (!fits) continue;
        open_pattern(out);
        for (int64_t kind = 0; kind < n; kind++)
            if (s->basis[p * n + kind]) add_to_pattern(out, kind, s->basis[p * n + kind]);
        close_pattern(out, histogram, (int64_t)(s->uses[p] + WORTHWHILE));
    }
}

fb_status fb_pack_relaxed(fb_histogram *histogram, int64_t effort, fb_patterns *out) {
    int64_t n = histogram->kinds, sums = histogram->capacity + 1;
    if (n == 0 || n * (n + sums) > effort / n) return done(); /* not even a turn per length */
    int32_t *integers = allocate(n * n + n + sums, sizeof *integers);
    double *reals = allocate(n * n + 3 * n + sums, sizeof *reals);
    int enough = integers && reals;
    if (enough) {
        double *vectors = reals + n * n;
        simplex s = {n,       integers,    integers + n * n, integers + n * n + n, reals,
                     vectors, vectors + n, vectors + 2 * n,  vectors + 3 * n};
        solve(&s, histogram, effort, out);
    }
    free(integers);
    free(reals);
    return enough ? done() : fail(FB_NO_MEMORY, 0);
}
