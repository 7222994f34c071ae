"""Telling the mean time of many steps from timing a few of them."""

import gc
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TypeVar

import numpy as np

Result = TypeVar("Result")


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


def mean_seconds(costs: Sequence[int], timed: Sequence[tuple[int, float]]) -> float:
    """Of steps with these costs, given the cost and the seconds of those that were timed.

    No typical step shows a lone, very wide batch. So the time follows a line through the timed steps to the mean
    cost of all. The line is flat on a device that waits for Python, and at its steepest goes through zero.
    """
    own, seconds = np.array(timed, np.float64).T
    steepest, spread = seconds.mean() / max(own.mean(), 1), own - own.mean()
    slope = np.clip(spread @ seconds / (spread @ spread), 0, steepest) if spread.any() else steepest
    return float(seconds.mean() + slope * (np.mean(costs) - own.mean()))
