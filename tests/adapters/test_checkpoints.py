"""A checkpoint of the first release finishes its run on that release's batches, on one rank and on two."""

import checkpoint_runs as runs
import pytest
from processes import run_on_two_ranks


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_on_two_ranks("checkpoint_runs.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.filterwarnings("ignore:.*more than max_tokens")  # Its plans did not count labels.
@pytest.mark.parametrize("case", runs.CASES)
def test_the_rest_of_the_run_is_the_releases_also_after_a_further_checkpoint(results_of, case):
    for ours, theirs, later in results_of(runs.finished, case):
        assert ours == theirs
        assert later
        assert later == theirs[-len(later) :]


def test_a_new_run_of_the_same_trainer_has_the_later_plans(tmp_path):
    runs.finished(tmp_path, "uniform")
    trainer, seen = runs.attached(tmp_path, "uniform", learning_rate=0.0)
    trainer.train()
    first = list(seen)
    trainer.train(str(tmp_path / "released" / "uniform" / "saved"))
    assert seen[len(first) :] != first[runs.STEP :]
    seen.clear()
    trainer.train()
    assert seen == first
