"""Choosing the few real rows on which a loss is tried."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fastbatch._core.plans import sample, stream_key
from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.table.row_source import Row
from fastbatch.table.sources import source_of

_FEWEST, _MOST = 4, 16
# Rows that must be read one by one may each be decoded.
_POOL, _SLOW_POOL = 1024, 256


def trial_rows(dataset: object, batch_size: int) -> tuple[list[Row], bool]:
    """The same rows on every rank, and whether they have the labels to tell one kind of mean from another.

    Half are pairs with the rarest labels: class weights show only between labels, and a supervised contrastive
    loss only within one.
    """
    source = source_of(dataset)
    size = min(len(source), _SLOW_POOL if source.names is None else _POOL)
    pool = list(source.rows(sample(len(source), size, stream_key("trial"))))
    count = min(max(batch_size, _FEWEST), _MOST)
    if batch_size < count:  # More rows than a batch must not need more memory than one.
        pool = sorted(pool, key=length_of)[: max(len(pool) // 2, count)][::-1]

    labels = [_labels_of(row) for row in pool]
    frequency = Counter(label for own in labels for label in own)
    rarest = [min(((frequency[label], label) for label in own), default=(len(pool) + 1, 0)) for own in labels]
    taken: Counter[tuple[int, float]] = Counter()
    chosen: list[int] = []
    for row in sorted(range(len(pool)), key=rarest.__getitem__):
        taken[rarest[row]] += 1
        if taken[rarest[row]] <= 2 and len(chosen) < count // 2:
            chosen.append(row)
    others = sorted((row for row in range(len(pool)) if row not in chosen), key=lambda row: rarest[row] == min(rarest))
    return [pool[row] for row in [*chosen, *others][:count]], len(frequency) != 1


def length_of(row: Row) -> int:
    return len(row.get("input_ids", ())) if isinstance(row, Mapping) else 0


def _labels_of(row: Row) -> set[float]:
    found = next((row[name] for name in ("labels", "label") if name in row), ()) if isinstance(row, Mapping) else ()
    values = np.ravel(found if hasattr(found, "__len__") else [found])
    return set(values.tolist()) - {IGNORED_LABEL} if values.dtype.kind in "biuf" else set()
