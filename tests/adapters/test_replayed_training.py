"""`attach(trainer, cuda_graphs=True)`, with a stand-in for CUDA graphs."""

import gc
import re
from functools import partial
from unittest import mock

import pytest
import replay_runs as runs
import replayed_trainers as trainers
import torch
import transformers
from families import VERSION_5
from replay_runs import llama
from replayed_trainers import text_rows, trainer_for, training
from unpadded_runs import logged_lines

import fastbatch as fb
from fastbatch.models.running import flat

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_accelerator")]


@pytest.mark.parametrize("name", trainers.TRAININGS)
def test_trainer_makes_the_same_run(tmp_path, name):
    trainers.check_training("cpu", tmp_path, *trainers.TRAININGS[name])


def llama_trainer(folder, **arguments):
    return trainer_for(folder, llama("cpu"), text_rows(24), **arguments)


@pytest.mark.parametrize("options", [{"pass_tokens": 0}, {"pass_tokens": 100}, {"strategy": "uniform"}], ids=str)
def test_steps_of_several_passes(tmp_path, options):
    make = partial(llama_trainer, tmp_path, **trainers.MERGED)
    found, expected = (training(make, "cpu", "replayed", cuda_graphs=on, **options) for on in (True, False))
    runs.assert_replayed(found)
    assert not expected.counts.captures
    runs.assert_agree(found, expected, 2e-4)


@pytest.mark.skipif(not VERSION_5, reason="TRL needs transformers 5")
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "LoRA"])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_with_its_checkpointing_and_its_reference(tmp_path, kind, lora):
    import trl
    from trl_trainers import trl_trainer

    def make():
        arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
        trainer = trl_trainer(tmp_path, kind, " a b" * 9, **arguments)
        if not lora:
            return trainer
        model, given = trainer.model, {"train_dataset": trainer.train_dataset, "peft_config": runs.lora_config()}
        transformers.set_seed(0)
        return getattr(trl, f"{kind}Trainer")(
            model, args=trainer.args, processing_class=trainer.processing_class, **given
        )

    found, expected = (training(make, "cpu", how) for how in ("replayed", "stock"))
    runs.assert_replayed(found)
    runs.assert_agree(found, expected, 2e-4)
    assert kind == "SFT" or found.counts.replays >= 3 * 4  # The reference's pass is replayed too.
    assert not found.counts.alive


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_evaluation_is_replayed_and_leaves_no_graph(tmp_path, call):
    rows = text_rows(24, labels=3)
    stock, ours = (trainer_for(tmp_path, trainers.classifier("cpu"), rows) for _ in range(2))
    with runs.running("replayed", "cpu") as counts:
        fb.attach(ours, cuda_graphs=True)
        found, expected = (getattr(trainer, call)(rows) for trainer in (ours, stock))
    if call == "predict":
        assert found.predictions == pytest.approx(expected.predictions, abs=1e-5)
    else:
        assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)
    assert counts.replays >= 6 and not counts.alive


def test_evaluation_during_training_keeps_the_graphs(tmp_path):
    once, often = (
        training(partial(llama_trainer, tmp_path, eval_strategy="steps", eval_steps=steps), "cpu", "replayed")
        for steps in (6, 1)
    )
    assert often.counts.captures == once.counts.captures < often.counts.replays / 3


def test_the_log_gives_graphs_seconds_and_memory(tmp_path):
    with logged_lines() as lines:
        found = training(partial(llama_trainer, tmp_path), "cpu", "replayed")
    (line,) = [line for line in lines if "graph" in line][-1:]
    assert int(re.search(r"(\d+) graphs?", line)[1]) == found.counts.captures // 2
    assert re.search(r"\d s\b", line) and re.search(r"\d [kKMG]i?B", line)


@pytest.mark.parametrize("obstacle", [None, "reentrant checkpointing", "long passes"])
def test_without_the_option_nothing_is_captured_and_the_log_names_it_where_it_would_replay(tmp_path, obstacle):
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    make = partial(llama_trainer, tmp_path, **reentrant if obstacle == "reentrant checkpointing" else {})
    limit = mock.patch.object(flat, "REPLAYED_OVER_HOST", 1e-9 if obstacle == "long passes" else 1e9)
    with runs.running("replayed", "cpu") as counts, limit, runs.warnings_of_ours(), logged_lines() as lines:
        fb.attach(trainer := make())
        trainer.train()
        assert not counts.captures and ("cuda_graphs=True" in lines[-1]) == (obstacle is None)
        fb.attach(trainer := make(), cuda_graphs=True)
        trainer.train()
        assert bool(counts.replays) == (obstacle is None) and "cuda_graphs=True" not in lines[-1]


def test_attach_keeps_the_option_of_an_earlier_unpad(tmp_path):
    with runs.running("replayed", "cpu") as counts:
        trainer = llama_trainer(tmp_path)
        fb.unpad(trainer.model, cuda_graphs=True)
        fb.attach(trainer)
        trainer.train()
    assert counts.replays >= 2 * trainer.state.global_step


def test_a_run_that_is_eager_by_rule_says_so_once(tmp_path):
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    make = partial(llama_trainer, tmp_path, **reentrant)
    found, expected = (training(make, "cpu", how) for how in ("replayed", "stock"))
    runs.assert_one_line(found, "reentrant")
    runs.assert_agree(found, expected, 2e-4)
    assert not found.counts.captures


class Failing(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        raise KeyboardInterrupt


def test_all_is_freed_when_training_ends_in_any_way_and_the_next_run_replays_anew(tmp_path):
    with runs.running("replayed", "cpu") as counts:
        fb.attach(trainer := llama_trainer(tmp_path, max_steps=2), cuda_graphs=True)
        trainer.add_callback(Failing)
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        gc.collect()
        assert counts.captures and not counts.alive

        trainer.remove_callback(Failing)
        before = counts.replays
        trainer.train()
        assert counts.replays >= before + 4 and not counts.alive

        before = counts.replays
        trainer.model(**runs.made_up_batch(trainer.model, 0)).loss.backward()
        assert counts.replays == before


def test_a_resumed_run_without_dropout_ends_at_the_same_weights(tmp_path):
    def weights(checkpoint=None, **arguments):
        fb.attach(trainer := llama_trainer(tmp_path, **arguments), cuda_graphs=True)
        trainer.train(checkpoint)
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()

    with runs.running("replayed", "cpu") as counts:
        unbroken = weights(save_strategy="steps", save_steps=3)
        before = counts.replays
        assert torch.allclose(weights(str(tmp_path / "checkpoint-3")), unbroken, atol=1e-6)
    assert counts.replays >= before + 6
