"""A release's checkpoint finishes on that release's batches, under the line that wrote it, on one rank and on two."""

import checkpoint_runs as runs
import pytest
from processes import run_on_two_ranks
from same_runs import run_of, trainer_for


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_on_two_ranks("checkpoint_runs.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.filterwarnings("ignore:.*more than max_tokens")  # Its plans did not count labels.
@pytest.mark.parametrize(("release", "case"), runs.RUNS)
def test_the_rest_of_the_run_is_the_releases_also_after_a_further_checkpoint(results_of, release, case):
    for ours, theirs, later in results_of(runs.finished, release, case):
        assert ours == theirs
        assert later
        assert later == theirs[-len(later) :]


@pytest.mark.parametrize("case", ["uniform", "random"])
def test_a_new_run_of_the_same_trainer_has_the_batches_of_a_new_run(tmp_path, case):
    runs.finished(tmp_path, "release-1", case)
    trainer, seen = runs.attached(tmp_path, case, learning_rate=0.0)
    trainer.train()
    first = list(seen)
    trainer.train(str(tmp_path / "released" / case / f"checkpoint-{runs.STEP}"))
    assert case == "random" or seen[len(first) :] != first[runs.STEP :]
    seen.clear()
    trainer.train()
    assert seen == first


def test_a_choice_that_finishes_a_plan_cannot_begin_one_over_the_trainers_own_sampler(tmp_path):
    runs.finished(tmp_path, "release-2", case := "own sampler, budget")
    trainer, _ = runs.attached(tmp_path / "released" / case, case)
    with pytest.raises(ValueError, match="would discard InOrder's own"):
        trainer.train()


def test_a_run_that_has_left_its_plan_is_not_put_back_on_it(tmp_path):
    def batches(options, step=0):
        saving = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 2}
        checkpoint = str(tmp_path / f"checkpoint-{step}") if step else None
        return run_of(trainer_for(tmp_path, "classification", **saving), options=options, checkpoint=checkpoint)[1]

    steps = len(batches({"strategy": "uniform"})) // 2
    without_attach = batches(None, steps)
    assert batches({}, steps + 2) == without_attach[2:] != []
