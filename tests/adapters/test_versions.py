"""`attach` against the stock trainers. `make slow` also runs this on the lowest torch and TRL that we declare."""

import pytest
import torch
import transformers
from merged_runs import (
    ANY_STEP,
    REGROUPED_MEANS,
    accumulating,
    accumulating_trl,
    assert_one_pass_a_step,
    same_runs,
)

import fastbatch as fb
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.profiles import unknown_loss
from fastbatch.models.checking.structure import Structure


def tokens(run):
    return sum(map(sum, run.tokens()))


def assert_gains(ours, stock):
    assert 0 < tokens(ours) < 0.9 * tokens(stock), ours.lines
    assert ours.warnings == []


@pytest.fixture
def uneven_answers(monkeypatch):
    """Ends generated answers after 1 to 6 tokens, so that some reach the limit of 4."""
    from trl_trainers import small_tokenizer

    stock, end = transformers.GenerationMixin.generate, small_tokenizer().eos_token_id

    def uneven(model, input_ids, **options):
        ids, start = stock(model, input_ids=input_ids, **options), input_ids.shape[1]
        return ids.where(torch.arange(ids.shape[1]) <= start + ids[:, [start]] % 6, end)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", uneven)


@pytest.mark.parametrize("arguments", [{}, {"gradient_checkpointing": True}], ids=str)
def test_a_step_of_trainer_is_one_pass(tmp_path, arguments):
    ours, stock = same_runs(lambda: accumulating(tmp_path, **arguments), **ANY_STEP)
    assert_gains(ours, stock)
    assert_one_pass_a_step(ours)


def test_a_classifier_gains(tmp_path):
    assert_gains(*same_runs(lambda: accumulating(tmp_path, "classification")))


@pytest.mark.parametrize(("kind", "with_lora"), [("SFT", False), ("DPO", False), ("DPO", True), ("Reward", False)])
def test_a_step_of_trl_is_one_pass_and_logs_the_stock_values(tmp_path, kind, with_lora):
    ours, stock = same_runs(lambda: accumulating_trl(tmp_path, kind, with_lora, 16), **ANY_STEP)
    assert_gains(ours, stock)
    assert_one_pass_a_step(ours)


def grpo(folder, **arguments):
    return accumulating_trl(folder, "GRPO", per_device_train_batch_size=4, max_steps=2, **arguments)


def test_grpo_gains(tmp_path, uneven_answers):
    assert_gains(*same_runs(lambda: grpo(tmp_path, beta=0.1), REGROUPED_MEANS))


def test_with_truncated_answers_masked_grpo_logs_the_stock_entropy(tmp_path, uneven_answers):
    ours, stock = same_runs(lambda: grpo(tmp_path, mask_truncated_completions=True))
    assert 0 < stock.figures[0]["completions/clipped_ratio"] < 1
    assert_gains(ours, stock)


def test_luspo_keeps_its_padding_in_the_versions_in_which_it_reads_that(tmp_path, uneven_answers):
    ours, stock = same_runs(lambda: grpo(tmp_path, loss_type="luspo"), REGROUPED_MEANS)
    if upstream.trl_version() >= (1, 10):
        assert_gains(ours, stock)
    else:
        assert tokens(ours) == tokens(stock)
        assert ["TRL before 1.10" in line for line in ours.warnings] == [True]


@pytest.mark.parametrize("version", ["1.17.1", "1.99.0.dev0"])
def test_answers_stay_in_their_micro_batches_under_a_version_that_nobody_has_read(tmp_path, monkeypatch, version):
    monkeypatch.setattr("trl.__version__", version)
    prompts = []

    def make():
        trainer = grpo(tmp_path)
        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        return trainer

    def note(model, args, kwargs):
        if torch.is_grad_enabled():
            prompts.append(kwargs["input_ids"].tolist())

    same_runs(make, force=True)
    assert prompts[:8] == prompts[8:] != []


@pytest.mark.parametrize(
    ("kind", "has_liger", "unknown_in", "known_in"),
    [("SFT", True, "0.29.1", "1.0.0"), ("KTO", False, "1.8.0", "1.10.0"), ("DPO", True, "1.13.0", "1.15.0")],
)
def test_a_loss_of_trl_is_known_only_in_versions_that_read_no_padding(
    tmp_path, monkeypatch, kind, has_liger, unknown_in, known_in
):
    trainer = accumulating_trl(tmp_path, kind, count=4)
    trainer.args.use_liger_kernel = has_liger
    monkeypatch.setattr("trl.__version__", unknown_in)
    assert "TRL before" in unknown_loss(trainer)
    monkeypatch.setattr("trl.__version__", known_in)
    assert unknown_loss(trainer) == ""


def test_the_model_is_looked_over_once_though_trl_adds_a_hook_at_each_micro_batch(tmp_path, monkeypatch):
    made, stock = [], Structure.__init__
    monkeypatch.setattr(Structure, "__init__", lambda self, *args: made.append(self) or stock(self, *args))
    trainer = accumulating_trl(tmp_path, "DPO", True, 16, gradient_checkpointing=True)
    fb.attach(trainer)
    trainer.train()
    assert trainer.state.global_step == 2
    assert len(made) == 1
