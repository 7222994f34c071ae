"""Ranks that have no process group cannot compare their rows, so a source's generator must show its seed."""

import random

import numpy as np
import pytest
import torch
from toys import named_rows, names_in

import fastbatch as fb
from fastbatch.streams import upstream

ROWS = named_rows(120)


class Shuffled:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        if isinstance(self.generator, torch.Generator):
            return (ROWS[i] for i in torch.randperm(len(ROWS), generator=self.generator))
        self.generator.shuffle(rows := [*ROWS])
        return iter(rows)


def from_the_system():
    (generator := torch.Generator()).manual_seed(2**63 + 5)  # As large as nearly all that seed() gives.
    return generator


def drawn_from():
    (generator := random.Random()).random()
    return generator


def rows_of_ranks(make, ranks=2):
    streams = [fb.BatchStream(make(), fb.Collator(pad_token_id=0), 4, rank=r, world_size=ranks) for r in range(ranks)]
    return sorted(row for stream in streams for batch in stream for row in names_in(batch))


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize(
    "generator", [random.Random, drawn_from, random.SystemRandom, np.random.RandomState, from_the_system]
)
def test_one_without_a_seed_is_refused_on_several_ranks(generator, mixes):
    def make():
        return fb.MixtureStream({"a": Shuffled(generator())}, {"a": 1}) if mixes else Shuffled(generator())

    assert rows_of_ranks(make, 1) == list(range(120))
    with pytest.raises(ValueError, match=r"lose and repeat rows.*seed"):
        rows_of_ranks(make)


@pytest.mark.parametrize(
    "generator", [lambda: random.Random(3), lambda: np.random.RandomState(3), lambda: torch.Generator().manual_seed(3)]
)
def test_one_with_a_seed_gives_each_row_once(generator):
    assert rows_of_ranks(lambda: Shuffled(generator())) == list(range(120))


@pytest.mark.parametrize("seed", [0, 42, -7, 2**200, 1.5, "a name", b"bytes"])
def test_any_seed_of_pythons_generator_shows(seed):
    assert upstream.has_short_seed(random.Random(seed))
