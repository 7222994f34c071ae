"""balance_ranks=True, and sharded models, on one rank here, and on two real processes."""

import numpy as np
import pytest
import torch
import unpadded_runs as runs
from processes import run_on_two_ranks
from trainer_runs import VERSION_5, task_rows

import fastbatch as fb


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_on_two_ranks("unpadded_runs.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("loss", "accumulated"), runs.UPDATES)
def test_the_update_is_that_of_random_batches_or_there_is_a_message(two_ranks, loss, accumulated):
    ranks, is_mean = [rank["update", loss, accumulated] for rank in two_ranks], runs.LOSSES[loss][2]
    assert (max(rank["error"] for rank in ranks) < 1e-5) == is_mean
    assert ["grouping changes it" in said for said in ranks[0]["warnings"]] == [True] * (not is_mean)
    if VERSION_5 and loss != "seq2seq":  # "groups" would not pay for such short rows.
        assert sum(rank["tokens"] for rank in ranks) < 0.9 * sum(rank["padded"] for rank in ranks)


@pytest.mark.skipif(not VERSION_5, reason="BERT runs in groups under transformers 4")
@pytest.mark.parametrize("loss", ["classification", "class-weighted"])
def test_ranks_get_like_numbers_of_tokens_whatever_the_loss(two_ranks, loss):
    first, second = (rank["update", loss, 1] for rank in two_ranks)
    lengths = fb.lengths_of(task_rows("causal", runs.ROWS))
    plan = fb.BatchSampler(lengths, 8, strategy="unpadded", seed=42, world_size=2).plan()
    loads = [lengths[batch].sum() for batch in plan]
    assert [first["tokens"], second["tokens"]] == [sum(loads[::2]), sum(loads[1::2])]
    assert f"on rank 0, the model computed {first['tokens']} tokens" in first["lines"][-1]
    assert second["lines"] == []


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_that_counts_rows_alike_is_not_weighted_by_labels(results_of, reduction):
    assert max(results_of(runs.by_rows, reduction)) < 1e-5


def test_each_rank_unpads_from_its_own_first_padded_batch_and_none_waits(two_ranks):
    assert [rank["gathering",] for rank in two_ranks] == [[18, 11, 11], [11, 11, 11]]


def test_a_resumed_run_has_the_weights_of_an_unbroken_one(results_of):
    for unbroken, resumed in results_of(runs.resumed):
        assert torch.equal(resumed, unbroken)


@pytest.mark.parametrize("loss", runs.PREDICTIONS)
def test_predictions_and_their_loss_are_the_stock_trainers(results_of, loss):
    for ours, stock in results_of(runs.predicted, loss):
        np.testing.assert_allclose(ours.predictions, stock.predictions, atol=1e-5)
        assert ours.label_ids.tolist() == stock.label_ids.tolist()
        assert ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"], rel=1e-5)


@pytest.mark.skipif(not VERSION_5, reason="transformers 4 cannot shard on a CPU")
@pytest.mark.parametrize("task", runs.SHARDED)
def test_fsdp2(two_ranks, task):
    ranks = [rank["sharded", task] for rank in two_ranks]
    assert max(rank["error"] for rank in ranks) < 1e-5
    real = sum(len(row["input_ids"]) for row in task_rows(task, runs.ROWS))
    assert real <= sum(rank["tokens"] for rank in ranks) < 1.05 * real


@pytest.mark.parametrize("order", runs.ORDERS)
def test_fsdp2_in_a_loop_runs_flat_and_never_in_groups(two_ranks, order):
    for rank, real, padded in zip(two_ranks, (75, 18), (300, 18), strict=True):
        error, tokens, warnings = rank["sharded_by_hand", "llama", order]
        assert (error < 1e-5, tokens, warnings) == (True, real, [])
        error, tokens, (warning,) = rank["sharded_by_hand", "bloom", order]
        assert (error < 1e-5, tokens) == (True, padded)
        assert "ranks that share its weights" in warning
