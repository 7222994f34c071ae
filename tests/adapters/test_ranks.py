"""Each test runs on one rank here, and on two real processes."""

import numpy as np
import pytest
import torch
import trainer_runs as runs
from processes import run_on_two_ranks

import fastbatch as fb


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_on_two_ranks("trainer_runs.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", runs.COVERAGE)
def test_every_row_once_an_epoch_in_equal_steps(results_of, case):
    ranks, count = results_of(runs.coverage, case), runs.COVERAGE[case][0]
    for epoch in zip(*ranks, strict=True):
        assert len(set(map(len, epoch))) == 1
        # A rank whose stream ends early runs its last batch again, at no weight.
        batches = [b for share in epoch for i, b in enumerate(share) if case != "stream" or share[i - 1 : i] != [b]]
        assert sorted(row for batch in batches for row in batch) == list(range(count))
    assert count < 10 or ranks[0][0] != ranks[0][1]


@pytest.mark.parametrize("case", runs.RESUMES)
def test_a_resumed_run_has_the_batches_and_weights_of_an_unbroken_one(results_of, case):
    for (batches, weights), *resumed in results_of(runs.resume, case):
        for rest, resumed_weights in resumed:
            assert len(batches) / 3 < len(rest) <= len(batches) * 2 / 3
            assert rest == batches[-len(rest) :]
            assert torch.equal(resumed_weights, weights)


@pytest.mark.parametrize("step", runs.STEPS)
@pytest.mark.parametrize("task", [*runs.TASKS, "packed"])
def test_a_step_has_the_gradient_and_loss_of_one_large_batch(results_of, task, step):
    assert max(results_of(runs.gradient_error, task, step)) < 1e-5


@pytest.mark.parametrize(("task", "count"), runs.EVALUATIONS)
def test_evaluation_is_in_dataset_order_with_the_true_mean_loss(results_of, task, count):
    rows = runs.task_rows(task, count)
    for (first, second), given, (loss, logits) in results_of(runs.evaluation, task, count):
        assert first.metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
        assert np.array_equal(first.predictions, second.predictions)
        assert np.array_equal(first.predictions, given.predictions)
        assert np.array_equal(first.label_ids, given.label_ids)
        assert len(first.predictions) == len(given.inputs) == len(given.losses) == count
        for i, row in enumerate(rows):
            real = (i,) if task == "classification" else (i, slice(len(row["input_ids"])))
            np.testing.assert_allclose(first.predictions[real], logits[real], atol=1e-4)
            assert first.label_ids[real].tolist() == row["labels"]
            assert given.inputs[i, : len(row["input_ids"])].tolist() == row["input_ids"]


def test_rows_that_two_ranks_cannot_share_are_refused(two_ranks):
    assert all("drop_last" in rank["refusal",] for rank in two_ranks)


def test_ranks_with_different_lengths_cannot_lose_rows(two_ranks):
    for message, labels in (rank["other_lengths",] for rank in two_ranks):
        assert "different lengths" in message
        assert labels == [i % 3 for i in range(20)]


def test_ranks_with_other_rows_of_the_same_lengths_are_refused(two_ranks):
    for messages in (rank["other_rows",] for rank in two_ranks):
        assert ["ranks 0 and 1 differ in column" in message for message in messages] == [True, True]


def test_a_checkpoint_of_other_rows_of_the_same_lengths_is_refused(tmp_path):
    def trainer(rows):
        made = runs.trainer_of(tmp_path, runs.Recorder(), rows, save_strategy="steps", save_steps=1, max_steps=2)
        fb.attach(made, strategy="uniform")
        return made

    rows = [{"input_ids": [n + 1] * 4, "labels": n % 3} for n in range(20)]
    trainer(rows).train()
    with pytest.raises(ValueError, match=r"rows have changed in column 'input_ids'.*ignore_data_skip"):
        trainer(rows[::-1]).train(str(tmp_path / "checkpoint-1"))


@pytest.mark.parametrize("static_graph", [False, True] if runs.VERSION_5 else [False])
def test_ranks_meet_only_at_a_steps_ends_and_a_static_graph_can_be_split(two_ranks, static_graph):
    for calls, error in (rank["meetings", static_graph] for rank in two_ranks):
        assert calls == ["gather", "reduce"] * 2
        assert error < 1e-5
