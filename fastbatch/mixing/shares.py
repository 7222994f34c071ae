"""How a budget of rows is shared among sources."""

import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real
from typing import Any


def check_sources(sources: Any) -> None:
    if not isinstance(sources, Mapping) or not sources:
        raise ValueError("sources must be a dict with at least one named dataset, such as {'hi': hindi}.")


def real_number(name: str, value: Any, *, zero: bool = True) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) < math.inf
        or not (value or zero)
    ):
        raise ValueError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, not {value!r}.")
    return float(value)


def named_weights(weights: Any, names: list[Any]) -> list[Fraction]:
    if not isinstance(weights, Mapping):
        raise ValueError(f"weights must be a dict with a weight for each of {names}.")
    if unknown := [name for name in weights if name not in names]:
        raise ValueError(f"weights names {unknown[0]!r}, which is not among the sources {names}.")
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"source {missing[0]!r} has no weight. Give it one, or 0 to leave it out.")
    found = [Fraction(real_number(f"The weight of {name!r}", weights[name])) for name in names]
    if not any(found):
        raise ValueError("All weights are 0. Give at least one source a weight above 0.")
    return found


def power_weights(sizes: list[int], alpha: float) -> list[Fraction]:
    # Relative to the largest, so that no alpha overflows.
    largest = max(sizes)
    return [Fraction((size / largest) ** alpha if size else 0) for size in sizes]


def unimax_weights(sizes: list[int], budget: int, max_epochs: float) -> list[Fraction]:
    """Smallest source first, each takes the lesser of an equal share of what is left and `max_epochs` passes."""
    passes = Fraction(str(max_epochs))
    limits = [math.floor(size * passes) for size in sizes]
    if sum(limits) < budget:
        raise ValueError(
            f"max_epochs={max_epochs:g} allows {sum(limits):,} rows, fewer than size={budget:,}. "
            "Lower size, or raise max_epochs."
        )
    weights, left = [Fraction(0)] * len(sizes), Fraction(budget)
    for taken, source in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        weights[source] = min(left / (len(sizes) - taken), Fraction(limits[source]))
        left -= weights[source]
    return weights


def apportion(weights: list[Fraction], total: int) -> list[int]:
    """Whole counts that add up to `total`, by largest remainder."""
    whole = sum(weights)
    exact = [weight * total / whole for weight in weights]
    counts = [math.floor(share) for share in exact]
    for source in sorted(range(len(exact)), key=lambda i: counts[i] - exact[i])[: total - sum(counts)]:
        counts[source] += 1
    return counts
