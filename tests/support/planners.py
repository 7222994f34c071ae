"""Each planner from one call, as the samplers make them."""

import numpy as np

from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.packs import PackSpec
from fastbatch.planning.shapes import ShapeSpec


def _maker(spec):
    return lambda sizes, *values, world_size=1, **options: spec(*values, **options).planner(sizes, world_size)


BatchPlanner, PackPlanner, ShapePlanner = map(_maker, (BatchSpec, PackSpec, ShapeSpec))


def padded_tokens(plan, widths):
    return np.array([len(rows) * widths[rows].max() for rows in plan], np.int64)
