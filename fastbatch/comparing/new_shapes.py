"""What a fresh process pays for each shape that is new to it: a compiled graph, or a kernel's plan."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

Shape = tuple[object, ...]
Shapes = frozenset[Shape]
# A first run that takes less than this many times a later one may only be noise.
_CLEARLY_SLOWER = 1.25
# A compiler stops making graphs, so only the latest shapes tell what further ones will cost.
_LATEST = 3


class FirstRun(NamedTuple):
    """A step's seconds when it first ran, and once it had."""

    shapes: Shapes
    cold: float
    warm: float


def seconds_for_new_shapes(runs: Sequence[FirstRun], expected: float, paid: dict[Shape, float]) -> float:
    """In a run that meets so many shapes. `paid` has what other strategies paid in this process, and so spared it."""
    total, prices = 0.0, dict[Shape, float]()
    for shapes, cold, warm in runs:
        excess, new = cold - warm if cold > _CLEARLY_SLOWER * warm else 0.0, shapes - prices.keys()
        for shape in new:
            prices[shape] = paid[shape] = max(excess / len(new), paid.get(shape, 0.0))
        total += max(excess, sum(prices[shape] for shape in new))
    further = median([*prices.values()][-_LATEST:]) if len(prices) >= _LATEST else 0.0
    return total + further * max(expected - len(prices), 0)


def shapes_expected(first: Sequence[Shapes], steps: int) -> float:
    """In so many steps, of which these are the first. Past them it is Chao's estimate, from the rare shapes."""
    counts = Counter(shape for shapes in first[:steps] for shape in shapes)
    times_met = Counter(counts.values())
    once, twice = times_met[1], times_met[2]
    if steps <= len(first) or once < 2:
        return len(counts)
    unseen = once * (once - 1) / (2 * (twice + 1))
    return len(counts) + unseen * (1 - (1 - once / (len(first) * unseen + once)) ** (steps - len(first)))
