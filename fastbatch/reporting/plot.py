"""The report's picture."""

from typing import Any

import numpy as np

from fastbatch._core.arguments import Array
from fastbatch.planning.cost import across
from fastbatch.planning.plan import Plan

_REAL, _PADDING = "#2b6cb0", "#f6ad55"
_SHOWN_STEPS, _MOST_ROWS = 10, 4000


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), layout="constrained")


def draw(
    lengths: Array, sizes: Array, width: int, plans: dict[str, Plan], paddings: dict[str, float], batch_size: int
) -> Any:
    """`lengths` are whole rows', and `sizes` their parts' as they were planned."""
    figure = new_figure(11, 6)
    panels = figure.subplot_mosaic([["lengths"] * len(plans), list(plans)], height_ratios=[1, 2])
    # Whole-numbered bins, or some would span more lengths than others and stand out.
    step = int(lengths.max()) // 100 + 1
    panels["lengths"].hist(lengths, range(0, int(lengths.max()) + step + 1, step), color=_REAL)
    panels["lengths"].set(title=f"Lengths of {len(lengths):,} rows", xlabel="length", ylabel="rows", xlim=0)
    if lengths.max() > width:
        panels["lengths"].axvline(width, color="black", linestyle="--", label="max_length")
        panels["lengths"].legend()

    shown = min(_SHOWN_STEPS * batch_size, _MOST_ROWS, len(lengths))
    for name, plan in plans.items():
        offsets = plan.offsets[: np.searchsorted(plan.offsets, shown) + 1]
        parts = sizes[plan.indices[: offsets[-1]]]
        real, padded = across(parts), np.repeat(across(np.maximum.reduceat(parts, offsets[:-1])), np.diff(offsets))
        axes = panels[name]
        for values, color, label in ((padded, _PADDING, "padding"), (real, _REAL, "real tokens")):
            axes.stairs(values[:shown], orientation="horizontal", fill=True, color=color, label=label)
        axes.set(title=f"{name}: {paddings[name]:.0%} padding", xlabel="tokens", xlim=(0, width), ylim=(shown, 0))
    first = panels[next(iter(plans))]
    first.set_ylabel("the first rows, as trained on")
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure
