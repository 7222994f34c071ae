"""Specs and costs, and that a new one needs nothing but its own code."""

import json
from dataclasses import FrozenInstanceError
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import quick

from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import Boxed, Cost, Padded
from fastbatch.planning.packs import PackSpec
from fastbatch.planning.shapes import ShapeSpec

SPECS = [BatchSpec(np.int64(3), 90, seed=np.int8(2)), PackSpec(9, too_long="drop"), ShapeSpec(2, 8, drop_last=True)]


@pytest.mark.parametrize("spec", SPECS)
def test_a_spec_is_frozen_and_comes_back_from_its_json(spec):
    saved = json.loads(json.dumps(spec.to_json()))
    assert type(spec)(**saved["options"], version=saved["plan_version"]) == spec
    with pytest.raises(FrozenInstanceError):
        spec.seed = 1


@quick
@given(st.lists(st.integers(1, 4), max_size=5), st.integers(1, 3), st.integers(1, 9), st.integers(0, 30), st.data())
def test_costs_equal_their_plain_definitions(batch_sizes, parts, multiple, fixed, data):
    offsets = np.cumsum([0, *batch_sizes])
    sizes = np.random.default_rng(data.draw(st.integers(0, 99))).integers(0, 50, (offsets[-1], parts), np.int32)
    batches = [sizes[start:end] for start, end in pairwise(offsets)]

    def rounded(size):
        return next(width for width in range(0, 99, multiple) if width >= size)

    padded = [len(rows) * sum(rounded(max(fixed, *part)) for part in rows.T) for rows in batches]
    boxed = [len(rows) * np.prod([*rows.max(0)[:-2], *map(rounded, rows.max(0)[-2:])]) for rows in batches]
    assert Padded(multiple, fixed).of_batches(sizes, offsets).tolist() == padded
    assert Boxed(multiple).of_batches(sizes, offsets).tolist() == boxed
    assert Cost().of_batches(sizes, offsets).tolist() == [rows.sum() for rows in batches]
    assert Padded(multiple).of_rows(sizes[:, 0]).tolist() == [Padded(multiple).width(n) for n in sizes[:, 0].tolist()]


def test_a_new_cost_bounds_the_batches_and_counts_them():
    class Squared(Padded):
        def of_parts(self, sizes):
            return sizes * sizes

    class SquaredSpec(BatchSpec):
        cost = Squared()

    lengths = np.random.default_rng(0).integers(1, 30, 200)
    planner = SquaredSpec(max_tokens=1000).planner(lengths)
    costs = [len(rows) * lengths[rows].max() ** 2 for rows in planner.plan(0)]
    assert 900 < max(costs) <= 1000
    assert planner.computed(planner.plan(0)) == sum(costs)
