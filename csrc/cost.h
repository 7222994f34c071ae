/* What a padded batch costs, for every kernel that cuts rows. A width is a row's cost alone, which the planner's
 * cost (fastbatch/planning/cost.py) has worked out. */
#ifndef FASTBATCH_COST_H
#define FASTBATCH_COST_H

#include "internal.h"

FB_INLINE int64_t batch_cost(int64_t rows, int64_t widest) { return rows * widest; }

/* The most rows whose batch costs no more than `budget`. `widest` is above 0. */
FB_INLINE int64_t rows_within(int64_t budget, int64_t widest) { return budget / widest; }

#endif
