from functools import partial

import pytest
from same_runs import against_stock, assert_same_run
from trainer_runs import VERSION_5
from unpadded_runs import inputs_of

import fastbatch as fb

if not VERSION_5:
    pytest.skip("TRL needs transformers 5", allow_module_level=True)
from trl_trainers import trl_trainer, update_of

pytestmark = pytest.mark.filterwarnings("error:fastbatch")


@pytest.fixture
def made(tmp_path):
    return partial(trl_trainer, tmp_path)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
@pytest.mark.parametrize(
    ("options", "size", "accumulated"),
    [
        ({"balance_ranks": True}, 8, 2),
        ({"strategy": "uniform"}, 8, 2),
        ({"strategy": "split", "micro_batches": 3}, 16, 1),
        ({"max_tokens": 256}, 1, 16),
    ],
    ids=str,
)
def test_a_step_is_the_stock_trainers_on_fewer_tokens(made, kind, options, size, accumulated):
    expected, padded, _ = update_of(made(kind, per_device_train_batch_size=16))
    trainer = made(kind, per_device_train_batch_size=size, gradient_accumulation_steps=accumulated)
    found, tokens, _ = update_of(trainer, **options)
    assert (found - expected).norm() < 1e-5 * expected.norm()
    assert tokens < padded
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] > 0


def test_the_reference_model_is_unpadded_too_until_a_sampler_is_attached(made):
    trainer = made("DPO")
    (line,) = update_of(trainer, strategy="unpadded")[2]
    assert "the models beside it computed" in line
    with inputs_of(trainer.ref_model.model.layers[0].mlp, lambda _, hidden: len(hidden)) as rows:
        trainer.train()
        assert set(rows) == {1}
        fb.attach(trainer, fb.BatchSampler([1] * 16, 8))
        trainer.train()
    assert rows[-1] == 16


GRPO = {"num_generations": 4, "max_completion_length": 4, "max_steps": 2}


def test_grpo_keeps_its_groups_and_its_update(made):
    results = []
    for options in ({}, {"strategy": "unpadded"}):
        trainer, prompts = made("GRPO", **GRPO), []
        reward = trainer.reward_funcs[0]
        trainer.reward_funcs[0] = lambda seen=prompts, own=reward, **given: (
            seen.append(given["prompts"]) or own(**given)
        )
        results.append((*update_of(trainer, **options)[:2], prompts))
    (expected, padded, groups), (found, tokens, ours) = results
    assert ours == groups
    assert all(len(set(batch[i : i + 4])) == 1 for batch in ours for i in (0, 4))
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert tokens < padded


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "uniform"},
        {"strategy": "split"},
        {"max_tokens": 99},
        {"column": "prompt"},
        {"sampler": fb.BatchSampler([1] * 16, 8)},
    ],
)
@pytest.mark.parametrize("kind", ["GRPO", "KTO"])
def test_strategies_that_would_break_a_trainers_batches_are_refused(made, kind, options):
    with pytest.raises(ValueError, match=f'discard {kind}Trainer.*"unpadded"'):
        fb.attach(made(kind, **GRPO if kind == "GRPO" else {}), **options)


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward", "KTO", "GRPO"])
def test_the_default_is_the_stock_run(made, kind, accumulated):
    arguments = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": accumulated, "logging_steps": 1}
    arguments |= GRPO | {"max_steps": 4, "per_device_train_batch_size": 8} if kind == "GRPO" else {}
    assert_same_run(against_stock(lambda: made(kind, **arguments)))


def test_sft_can_be_packed_and_preferences_cannot(made):
    expected, padded, _ = update_of(made("SFT", per_device_train_batch_size=16))
    sft, dpo, reward, grpo = made("SFT"), made("DPO"), made("Reward"), made("GRPO", **GRPO)
    for trainer in (sft, dpo, reward, grpo):
        trainer.data_collator = fb.PackingCollator(capacity=64)
    found, tokens, _ = update_of(sft, batch_size=16)
    assert (found - expected).norm() < 1e-5 * expected.norm()
    assert tokens < padded
    for trainer in (dpo, reward, grpo):
        with pytest.raises(ValueError, match=r"input_ids|discard|one row"):
            fb.attach(trainer)


@pytest.mark.parametrize("name", ["aot", "aot_unpaired", "sft"])
def test_a_loss_that_sorts_its_rows_or_counts_their_tokens_is_warned_of(made, name):
    with pytest.warns(UserWarning, match=f'with loss_type="{name}", a row'):
        fb.attach(made("DPO", loss_type=[name]), strategy="split")
