import numpy as np
import pytest

from fastbatch.comparing.new_shapes import FirstRun, seconds_for_new_shapes, shapes_expected


def first_runs(*colds):
    return [FirstRun(frozenset({(width,)}), cold, 1.0) for width, cold in enumerate(colds)]


def test_shapes_that_were_not_timed_cost_what_the_latest_did():
    assert seconds_for_new_shapes(first_runs(3, 3, 1, 3), 10, {}) == 3 * 2 + 6 * 2
    assert seconds_for_new_shapes(first_runs(31, 21, 1, 1), 100, {}) == 50
    assert seconds_for_new_shapes(first_runs(31, 21), 100, {}) == 50


def test_noise_costs_nothing():
    assert seconds_for_new_shapes(first_runs(1.2, 0.8, 1.1), 100, {}) == 0


def test_a_shape_that_another_strategy_met_first_costs_as_much():
    paid = {}
    assert seconds_for_new_shapes(first_runs(3, 5), 2, paid) == seconds_for_new_shapes(first_runs(1, 1), 2, paid) == 6


def test_a_shape_is_paid_for_once():
    assert seconds_for_new_shapes([*first_runs(3), *first_runs(1)], 1, {}) == 2


@pytest.mark.parametrize("spread", [0.01, 0.3, 1.0])
@pytest.mark.parametrize("steps", [50, 200, 600])
def test_the_first_steps_tell_how_many_shapes_a_run_meets(spread, steps):
    runs = np.random.default_rng(0).lognormal(4.5, spread, (40, 600)).astype(int)
    expected = [shapes_expected([frozenset({(width,)}) for width in widths[:200]], steps) for widths in runs]
    met = [len(set(widths[:steps])) for widths in runs]
    assert np.mean(expected) == pytest.approx(np.mean(met), rel=0.1 * (steps > 200))
