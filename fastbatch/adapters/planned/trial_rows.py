"""Choosing the few real rows on which a loss is tried."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fastbatch._core.plans import sample, stream_key
from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.planning.cost import Padded
from fastbatch.planning.planner import Planner
from fastbatch.table.row_source import Row
from fastbatch.table.sources import source_of

FEWEST_ROWS, _MOST_ROWS = 3, 16
# Rows that must be read one by one may each be decoded.
_POOL, _SLOW_POOL = 1024, 256


def trial_rows(dataset: object, planner: Planner) -> tuple[list[Row], bool]:
    """The same rows on every rank, and whether they have the labels to tell one kind of mean from another.

    Padded into one batch, they cost no more than the plan's largest batch, and so need no more memory.
    """
    source, sizes, plan = source_of(dataset), planner.sizes, planner.plan(0)
    budget = planner.spec.cost.of_batches(sizes[plan.indices], plan.offsets).max()
    cost = planner.spec.cost if isinstance(planner.spec.cost, Padded) else Padded()
    count = min(len(source), _SLOW_POOL if source.names is None else _POOL)
    pool = sample(len(source), count, stream_key("trial"))
    costs = cost.of_rows(sizes[pool])
    # A long row would leave no room for the others.
    pool = pool[costs <= max(budget / (FEWEST_ROWS + 1), np.sort(costs)[:FEWEST_ROWS].max())]
    rows = list(source.rows(pool))
    labels = [_labels_of(row) for row in rows]
    chosen: list[int] = []
    fitting = int(budget // max(cost.of_rows(sizes[pool]).max(), 1))
    for place in _rare_labels_first(labels, min(fitting, _MOST_ROWS)):
        if cost.of_batches(sizes[pool[[*chosen, place]]], np.array([0, len(chosen) + 1]))[0] <= budget:
            chosen.append(place)
    return [rows[place] for place in chosen], len(set().union(*labels)) != 1


def _rare_labels_first(labels: list[set[float]], count: int) -> list[int]:
    """Half are pairs with the rarest labels: class weights show only between labels, and a supervised contrastive
    loss only within one.
    """
    frequency = Counter(label for of_row in labels for label in of_row)
    rarest = [min(((frequency[label], label) for label in of_row), default=(len(labels) + 1, 0)) for of_row in labels]
    taken: Counter[tuple[int, float]] = Counter()
    pairs: list[int] = []
    for row in sorted(range(len(labels)), key=rarest.__getitem__):
        taken[rarest[row]] += 1
        if taken[rarest[row]] <= 2 and len(pairs) < max(count // 2, 2):
            pairs.append(row)
    others = sorted((row for row in range(len(labels)) if row not in pairs), key=lambda row: rarest[row] == min(rarest))
    return [*pairs, *others][:_MOST_ROWS]


def _labels_of(row: Row) -> set[float]:
    labels = next((row[name] for name in ("labels", "label") if name in row), ()) if isinstance(row, Mapping) else ()
    values = np.ravel(labels if hasattr(labels, "__len__") else [labels])
    return set(values.tolist()) - {IGNORED_LABEL} if values.dtype.kind in "biuf" else set()
