"""The global generators of `random`, numpy and torch on the CPU, which a user's dataset or collator may draw on."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = tuple[Any, ...]


def random_state() -> RandomState:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_random_state(state: RandomState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


def has_moved_from(state: RandomState) -> bool:
    python, numpy, of_torch = random_state()
    return python != state[0] or not all(map(np.array_equal, numpy, state[1])) or not of_torch.equal(state[2])


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def random_state_preserved() -> Iterator[None]:
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


@contextmanager
def fixed_random_state() -> Iterator[None]:
    """Rows that are read under it are the same on every rank, and training's draws do not move."""
    with random_state_preserved():
        seed_all(0)
        yield
