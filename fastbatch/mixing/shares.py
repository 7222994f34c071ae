"""How a budget of rows is shared among sources."""

import math
from collections.abc import Mapping
from fractions import Fraction

from fastbatch._core.arguments import optional_number, real_number


def check_sources(sources: object) -> None:
    if not isinstance(sources, Mapping) or not sources:
        raise ValueError("sources must be a dict with at least one named dataset, such as {'hi': hindi}.")


def named_weights(weights: object, names: list[str]) -> list[Fraction]:
    if not isinstance(weights, Mapping):
        raise ValueError(f"weights must be a dict with a weight for each of {names}.")
    known = set(names)
    if unknown := [name for name in weights if name not in known]:
        raise ValueError(f"weights names {unknown[0]!r}, which is not among the sources {names}.")
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"source {missing[0]!r} has no weight. Give it one, or 0 to leave it out.")
    fractions = [Fraction(real_number(f"The weight of {name!r}", weights[name])) for name in names]
    if not any(fractions):
        raise ValueError("All weights are 0. Give at least one source a weight above 0.")
    return fractions


def weights_for(
    names: list[str],
    sizes: list[int],
    means: list[Fraction],
    budget: int,
    alpha: object,
    temperature: object,
    weights: object,
    max_epochs: object,
    max_rows: object,
) -> list[Fraction]:
    """See `Mixture`. The weights are of the unit of which a source's mean row has `means`."""
    options = {"alpha": alpha, "temperature": temperature, "weights": weights, "max_epochs": max_epochs}
    given = [name for name, value in options.items() if value is not None]
    if max_rows is not None and given[:1] in (["weights"], ["max_epochs"]):
        given.append("max_rows")
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} each set the shares. Pass only one of them.")
    if not any(sizes):
        raise ValueError("Every source is empty, so there are no rows to draw.")
    if weights is not None:
        usable = [weight * bool(rows) for weight, rows in zip(named_weights(weights, names), sizes, strict=True)]
        if not any(usable):
            raise ValueError("Every source with a weight above 0 is empty. Give a weight to one that has rows.")
        return usable
    if max_epochs is not None:
        return unimax_weights(sizes, means, max(budget, 1), real_number("max_epochs", max_epochs, zero=False))
    if temperature is not None:
        alpha = 1 / real_number("temperature", temperature, zero=False)
    cap = min(optional_number("max_rows", max_rows) or max(sizes), max(sizes))
    power = real_number("alpha", 1 if alpha is None else alpha)
    # Relative to the largest, so that no alpha overflows.
    amounts = [min(size, cap) * mean for size, mean in zip(sizes, means, strict=True)]
    largest = max(amounts)
    return [Fraction(float(amount / largest) ** power if amount else 0) for amount in amounts]


def of_rows(weights: list[Fraction], means: list[Fraction]) -> list[Fraction]:
    """Rounded to floats, or the exact sum of a thousand sources' would have thousands of digits."""
    return [
        weight if mean == 1 else Fraction(float(weight / mean)) for weight, mean in zip(weights, means, strict=True)
    ]


def unimax_weights(sizes: list[int], means: list[Fraction], budget: int, max_epochs: float) -> list[Fraction]:
    """Smallest source first, each takes the lesser of an equal share of what is left and `max_epochs` passes."""
    passes = Fraction(str(max_epochs))
    limits = [math.floor(size * passes) for size in sizes]
    if sum(limits) < budget:
        raise ValueError(
            f"max_epochs={max_epochs:g} allows {sum(limits):,} rows, fewer than size={budget:,}. "
            "Lower size, or raise max_epochs."
        )
    # Rows of the sources that are left, if each is to have one unit.
    rows_a_unit = of_rows([Fraction(1)] * len(sizes), means)
    weights, left, needed = [Fraction(0)] * len(sizes), Fraction(budget), sum(rows_a_unit)
    for source in sorted(range(len(sizes)), key=lambda source: limits[source] * means[source]):
        rows = min(left / needed * rows_a_unit[source], Fraction(limits[source]))
        weights[source], left, needed = rows * means[source], left - rows, needed - rows_a_unit[source]
    return weights


def apportion(weights: list[Fraction], total: int) -> list[int]:
    """Whole counts that add up to `total`, by largest remainder."""
    whole = sum(weights)
    exact = [weight * total / whole for weight in weights]
    counts = [math.floor(share) for share in exact]
    for source in sorted(range(len(exact)), key=lambda i: counts[i] - exact[i])[: total - sum(counts)]:
        counts[source] += 1
    return counts
