import logging
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planners import ShapePlanner
from references import quick

import fastbatch as fb


def best_bucket(height, width, area, multiple):
    sides = range(multiple, area // multiple + 1, multiple)
    grid = [(h, w) for h in sides for w in range(multiple, area // h + 1, multiple) if 100 * h * w >= 85 * area]
    kept = {(h, w): min(Fraction(h * width, w * height), Fraction(w * height, h * width)) for h, w in grid}
    return max((kept[h, w], h * w) for h, w in grid), kept


@quick
@given(st.integers(1, 40), st.integers(1, 40), st.integers(12, 150), st.sampled_from([1, 8]))
def test_each_image_gets_the_largest_bucket_of_those_that_crop_least(height, width, cells, multiple):
    area = cells * multiple**2 + multiple - 1
    ((h, w),) = fb.aspect_buckets([(height, width)], area, multiple).tolist()
    best, kept = best_bucket(height, width, area, multiple)
    assert (kept[h, w], h * w) == best


def test_it_says_each_buckets_images_and_crop(caplog):
    with caplog.at_level(logging.INFO, "fastbatch"):
        found = fb.aspect_buckets([(50, 50), (100, 100), (100, 125)], 128 * 128, 64)
    assert found.tolist() == [[128, 128]] * 3
    assert "3 images in 1 buckets; 6.7% of an image is cropped on average, and 20.0% at most" in caplog.text
    assert caplog.messages[0].splitlines()[-1].split() == ["128", "128", "3", "6.7%"]


def test_photos_fall_into_batches_of_one_bucket():
    generator = np.random.default_rng(0)  # As in COCO, the longer side is 640.
    shapes = generator.permuted(np.column_stack([np.full(100_000, 640), generator.integers(150, 641, 100_000)]), axis=1)
    buckets = fb.aspect_buckets(shapes)
    assert not (buckets % 64).any()
    assert 0.85 * 2**20 <= buckets.prod(axis=1).min() <= buckets.prod(axis=1).max() <= 2**20
    plan = ShapePlanner(buckets, 32).plan(0)
    assert all((buckets[rows] == buckets[rows[0]]).all() for rows in plan)
    assert len(plan) < 1.02 * len(shapes) / 32
    assert fb.aspect_buckets([]).shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([(4, 4), (0, 3)],), r"row 1 has the shape \(0, 3\)"),
        (([(3, 480, 640)],), r"row 0 .* \(height, width\)"),
        (([(4, 4), (2.5, 3)],), "row 1"),
        (([(4, 4)], 1024), "1024 \\* 1024"),
        (([(4, 4)], 2**30, 1), "Raise multiple"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        fb.aspect_buckets(*arguments)
