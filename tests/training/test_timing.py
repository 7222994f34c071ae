import gc

import numpy as np
import pytest

from fastbatch.training.timing import mean_seconds, time_of, typical

SKEWED = {
    "a lone wide batch": [5000, *range(100, 139)],
    "groups of unequal size": list(range(100, 1600, 100)),
    "a long tail": np.random.default_rng(0).lognormal(6, 1, 200).astype(int).tolist(),
}


@pytest.mark.parametrize("name", SKEWED)
@pytest.mark.parametrize(("fixed", "per_token"), [(0, 1e-4), (0.02, 1e-4), (0.02, 0)])
def test_a_few_steps_give_the_mean_time_of_all(name, fixed, per_token):
    costs = SKEWED[name]
    timed = [(costs[number], fixed + per_token * costs[number]) for number in typical(costs, 10)]
    assert mean_seconds(costs, timed) == pytest.approx(fixed + per_token * np.mean(costs))


def test_noise_between_like_steps_makes_no_steep_line():
    costs = [1000, 1001, 1299]
    assert mean_seconds(costs, [(1000, 1.0), (1001, 3.0)]) == pytest.approx(2.2, abs=0.01)
    assert mean_seconds(costs, [(1000, 3.0), (1001, 1.0)]) == 2
    assert mean_seconds(costs, [(1000, 2.0)]) == pytest.approx(2.2)
    assert mean_seconds([0, 0], [(0, 2.0)]) == 2


def test_typical_steps_are_one_of_each_size():
    assert typical([9, 1, 50, 2, 40, 3, 8, 7, 60], 3) == [3, 6, 2]
    assert typical([5, 4], 10) == [1, 0]


@pytest.mark.parametrize("collects", [False, True])
def test_garbage_waits_while_work_is_timed(collects):
    (gc.enable if collects else gc.disable)()
    try:
        assert time_of(gc.isenabled)[0] is False and gc.isenabled() == collects
        with pytest.raises(ZeroDivisionError):
            time_of(lambda: 1 / 0)
        assert gc.isenabled() == collects
    finally:
        gc.enable()
