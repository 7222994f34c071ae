"""Whether a way to batch costs accuracy. On a CPU, each core takes runs of its own, on one thread."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import mean, median

import pytest
import torch
from races.accuracy import accuracy_and_seconds

SEEDS = range(3)
METHODS = {
    "stock Trainer": None,
    "`group_by_length`": "group_by_length",
    "`fb.attach(trainer)`": "unpadded",
    '`strategy="uniform"`': "uniform",
}


@pytest.mark.timeout(3600)
def test_banking77(note):
    runs = [(method, seed) for method in METHODS.values() for seed in SEEDS]
    with ProcessPoolExecutor(1 if torch.cuda.is_available() else os.cpu_count(), get_context("spawn")) as pool:
        results = dict(zip(runs, pool.map(accuracy_and_seconds, *zip(*runs, strict=True)), strict=True))
    for name, method in METHODS.items():
        accuracies, seconds = zip(*(results[method, seed] for seed in SEEDS), strict=True)
        assert min(accuracies) > 50
        for what, value in ("% right", mean(accuracies)), ("worst seed", min(accuracies)), ("best", max(accuracies)):
            note(name, what, value)
        note(name, "seconds", median(seconds))
