"""How much padding a plan has, and how random it is."""

import numpy as np

from fastbatch import Plan
from fastbatch._core.arguments import Array


def padding_in(plan: Plan, sizes: Array) -> float:
    return float(1 - sizes[plan.indices].sum() / sum(len(rows) * sizes[rows].max(axis=0).sum() for rows in plan))


def met_again(first: Plan, second: Plan) -> float:
    """The share of the pairs of rows in a batch of the first plan that are in one batch of the second too."""
    batch_of = [np.repeat(range(len(plan)), np.diff(plan.offsets))[plan.indices.argsort()] for plan in (first, second)]
    together, sizes = np.unique(batch_of[0] * len(second) + batch_of[1], return_counts=True)[1], np.diff(first.offsets)
    return float((together * (together - 1)).sum() / (sizes * (sizes - 1)).sum())
