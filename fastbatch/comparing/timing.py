"""Telling the mean time of many steps from timing a few of them."""

import gc
from collections.abc import Callable, Sequence
from statistics import fmean
from time import perf_counter
from typing import TypeVar

import numpy as np

Result = TypeVar("Result")
# A step's cost and its seconds.
Timed = tuple[int, float]


def time_of(work: Callable[[], Result]) -> tuple[Result, float]:
    """Garbage waits: a full collection is rare in an epoch, but would outweigh a few steps."""
    collects = gc.isenabled()
    gc.disable()
    try:
        start = perf_counter()
        return work(), perf_counter() - start
    finally:
        if collects:
            gc.enable()


def typical(costs: Sequence[int], count: int) -> list[int]:
    """With the steps sorted by cost and cut into `count` equal groups, the one nearest to each group's mean."""
    every = np.array(costs)
    groups = np.array_split(every.argsort(kind="stable"), min(count, len(every)))
    return [int(group[np.abs(every[group] - every[group].mean()).argmin()]) for group in groups]


def mean_of_epoch(values: Sequence[int], steps: int) -> float:
    """From the first of its `steps`. A plan puts its costliest step first, so that one stands only for itself."""
    first, *others = values
    steps = max(steps, len(values))
    return (first + (steps - 1) * fmean(others or values)) / steps


def seconds_at(cost: float, usual: Sequence[Timed], largest: Timed) -> float:
    """On a line through the mean of the typical steps, none of which shows a lone, very wide batch.

    The largest step helps to find the slope, which is none on a device that waits for Python. Noise between like
    steps cannot make it steeper than the most that a token took, or the result less than half the quickest step.
    """
    costs, seconds = np.array([*usual, largest], np.float64).T
    steepest, spread = (seconds / costs.clip(1)).max(), costs - costs.mean()
    slope = np.clip(spread @ seconds / (spread @ spread), 0, steepest) if spread.any() else 0
    return float(max(seconds[:-1].mean() + slope * (cost - costs[:-1].mean()), seconds.min() / 2))
