import gc

import numpy as np
import pytest

from fastbatch.comparing.timing import mean_of_epoch, seconds_at, time_of, typical

SKEWED = {
    "a lone wide batch": [5000, *range(100, 139)],
    "groups of unequal size": list(range(100, 1600, 100)),
    "a long tail": np.random.default_rng(0).lognormal(6, 1, 200).astype(int).tolist(),
}


@pytest.mark.parametrize("name", SKEWED)
@pytest.mark.parametrize(("fixed", "per_token"), [(0, 1e-4), (0.02, 1e-4), (0.02, 0)])
def test_a_few_steps_give_the_mean_time_of_all(name, fixed, per_token):
    costs = SKEWED[name]
    *usual, largest = [(costs[i], fixed + per_token * costs[i]) for i in (*typical(costs, 10), np.argmax(costs))]
    assert seconds_at(np.mean(costs), usual, largest) == pytest.approx(fixed + per_token * np.mean(costs))


def test_a_rare_step_whose_attention_is_slow_counts_no_more_than_it_should():
    assert seconds_at((199 * 100 + 1000) / 200, [(100, 1.0)] * 10, (1000, 20.0)) == pytest.approx(1.095, abs=0.01)


def test_noise_between_like_steps_makes_no_steep_line():
    assert seconds_at(900, [(1000, 2.0)], (1001, 3.0)) == pytest.approx(1.7, abs=0.01)
    assert seconds_at(900, [(1000, 2.0)], (1001, 1.0)) == seconds_at(0, [(0, 2.0)], (0, 2.0)) == 2
    assert seconds_at(500, [(1000, 2.0)], (1001, 30.0)) > 0


def test_the_first_step_stands_for_no_other():
    assert mean_of_epoch([1000, 9, 11], 100) == 19.9
    assert mean_of_epoch([1000, 9, 11], 3) == mean_of_epoch([1000, 9, 11], 0) == 340
    assert mean_of_epoch([7], 1) == 7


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
