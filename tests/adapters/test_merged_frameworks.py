"""The trainers of TRL and sentence-transformers run a step in few passes, and their runs stay the stock ones."""

import pytest
import torch
from merged_runs import (
    ANY_STEP,
    REGROUPED_MEANS,
    accumulating_trl,
    assert_merged,
    assert_one_pass_a_step,
    same_runs,
    steps_of,
)
from peaks import peak_bytes_added
from trainer_runs import VERSION_5
from unpadded_runs import logged_lines

import fastbatch as fb

if not VERSION_5:
    pytest.skip("TRL and sentence-transformers are run on transformers 5", allow_module_level=True)
from sentence_trainers import sentence_trainer, texts

pytestmark = pytest.mark.slow
KINDS = ["SFT", "DPO", "Reward", "KTO"]


@pytest.mark.parametrize("kind", KINDS)
def test_by_default_no_pass_is_larger_than_stocks_largest(tmp_path, kind):
    """The last step is a short one."""
    ours, stock = same_runs(lambda: accumulating_trl(tmp_path, kind))
    assert_merged(ours, stock)
    assert max(map(max, ours.tokens())) <= max(map(max, stock.tokens()))


@pytest.mark.parametrize("kind", KINDS)
def test_with_lora_and_checkpointing(tmp_path, kind):
    """The reference of DPO and KTO is then the same model, with its adapters off."""
    ours, stock = same_runs(lambda: accumulating_trl(tmp_path, kind, True, gradient_checkpointing=True), **ANY_STEP)
    assert_one_pass_a_step(ours)
    assert ours.starts(gradients=False) == [starts[:1] for starts in stock.starts(gradients=False)]


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_a_separate_reference_model_has_one_pass_too(tmp_path, kind):
    ours, _ = same_runs(lambda: accumulating_trl(tmp_path, kind), **ANY_STEP)
    assert_one_pass_a_step(ours)
    assert ours.starts(gradients=False) == [[0]] * 3


def test_dpo_with_the_references_scores_computed_before(tmp_path):
    ours, _ = same_runs(lambda: accumulating_trl(tmp_path, "DPO", precompute_ref_log_probs=True), **ANY_STEP)
    assert_one_pass_a_step(ours)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_with_batches_of_one_row(tmp_path, kind):
    assert_merged(*same_runs(lambda: accumulating_trl(tmp_path, kind, count=20, **steps_of(1, 8))))


def test_sft_logs_a_routers_loss_for_each_micro_batch(tmp_path):
    changes = {"family": "mixtral", "num_local_experts": 4, "sliding_window": None, "output_router_logits": True}
    ours, stock = same_runs(lambda: accumulating_trl(tmp_path, "SFT", changes=changes, router_aux_loss_coef=1.0))
    assert_merged(ours, stock)
    assert "aux_loss" in ours.figures[0]


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_with_a_gradient_scaler(tmp_path, kind):
    def make():
        trainer = accumulating_trl(tmp_path, kind)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        return trainer

    assert_merged(*same_runs(make))


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_peak_memory_is_within_5_percent_of_stocks(tmp_path, kind):
    def peak(attaches):
        sizes = {"hidden_size": 64, "intermediate_size": 172, "head_dim": 32}
        trainer = accumulating_trl(tmp_path, kind, True, 16, sizes, gradient_checkpointing=True, **steps_of(1, 8))
        if attaches:
            fb.attach(trainer)
        return peak_bytes_added(trainer.train, torch.device("cpu"))

    with logged_lines() as lines:
        assert peak(True) <= 1.05 * peak(False)
    assert "passes for" in lines[-1]
    assert "16 passes for 16" not in lines[-1]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("GRPO", {}),
        ("GRPO", {"beta": 0.1, "num_iterations": 2}),
        ("GRPO", {"loss_type": "bnpo", "steps_per_generation": 8}),
        ("RLOO", {"beta": 0.1}),
    ],
    ids=str,
)
def test_stored_answers_go_through_one_pass(tmp_path, kind, arguments):
    ours, _ = same_runs(lambda: accumulating_trl(tmp_path, kind, **arguments), REGROUPED_MEANS, **ANY_STEP)
    assert_one_pass_a_step(ours)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_stored_answers_merge_by_default(tmp_path, kind):
    assert_merged(*same_runs(lambda: accumulating_trl(tmp_path, kind), REGROUPED_MEANS))


def test_answers_that_are_generated_inside_a_step_begin_a_new_pass(tmp_path):
    ours, _ = same_runs(lambda: accumulating_trl(tmp_path, "GRPO", steps_per_generation=2), REGROUPED_MEANS, **ANY_STEP)
    assert ours.starts() == [[0, 2]] * 2


@pytest.mark.parametrize("case", ["in-batch negatives", "triplets", "scored", "dict"])
def test_a_batchs_columns_go_through_one_pass(tmp_path, case):
    ours, stock = same_runs(lambda: sentence_trainer(tmp_path, case, logging_steps=1))
    assert ours.lookups() == [1] * len(stock.steps)
    assert min(stock.lookups()) > 1


@pytest.mark.parametrize("case", ["in-batch negatives", "triplets", "scored", "dict"])
def test_columns_and_micro_batches_go_through_one_pass(tmp_path, case):
    ours, stock = same_runs(lambda: sentence_trainer(tmp_path, case, logging_steps=1, **steps_of(4, 3)), **ANY_STEP)
    assert ours.lookups() == [1] * len(stock.steps)


def test_a_cross_encoders_texts_become_ids_only_in_its_loss_and_stay_apart(tmp_path):
    ours, stock = same_runs(lambda: sentence_trainer(tmp_path, "cross", **steps_of(4, 3)), **ANY_STEP)
    assert ours.lookups() == stock.lookups()
    assert ours.why_apart()


def test_columns_and_micro_batches_merge_by_default(tmp_path):
    assert_merged(*same_runs(lambda: sentence_trainer(tmp_path, "in-batch negatives", **steps_of(4, 4))))


def test_columns_that_are_alike_each_count(tmp_path):
    """As in SimCSE, where only dropout tells the two apart."""
    rows = texts(24, "anchor").map(lambda row: {"positive": row["anchor"]})
    ours, _ = same_runs(lambda: sentence_trainer(tmp_path, "in-batch negatives", rows))
    assert ours.lookups() == [1, 1]


def test_a_guide_model_gets_no_part_of_the_trained_one(tmp_path):
    ours, _ = same_runs(lambda: sentence_trainer(tmp_path, "guided", **steps_of(4, 2)), **ANY_STEP)
    assert ours.lookups() == [1] * 3


def test_pass_tokens_of_0_keeps_columns_apart(tmp_path):
    ours, stock = same_runs(lambda: sentence_trainer(tmp_path, "in-batch negatives", **steps_of(4, 2)), pass_tokens=0)
    assert ours.lookups() == stock.lookups()


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_cached_loss_keeps_its_pieces(tmp_path, micro_batches):
    ours, stock = same_runs(lambda: sentence_trainer(tmp_path, "cached", **steps_of(8, micro_batches)), **ANY_STEP)
    assert ours.lookups(gradients=False) == stock.lookups(gradients=False)
    assert ours.lookups() == stock.lookups()
    assert min(stock.lookups(gradients=False)) == 4 * micro_batches
