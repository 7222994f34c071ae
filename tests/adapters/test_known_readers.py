"""Ordinary scripts for Trainer and TRL gain under `attach`, with no override and no warning."""

import datasets
import peft
import pytest
import torch
import transformers
from observed_runs import assert_gains, messages, observe, observe_training, small_trainer, trained_weights
from same_runs import skewed_rows
from torch.nn.functional import cross_entropy
from trainer_runs import VERSION_5, tiny

import fastbatch as fb

pytestmark = pytest.mark.slow
CHECKPOINTING = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
needs_version_5 = pytest.mark.skipif(not VERSION_5, reason="TRL needs transformers 5")


@pytest.mark.parametrize("task", ["causal", "token classification", "classification"])
def test_label_smoothing(tmp_path, task):
    assert_gains(*observe_training(lambda: small_trainer(tmp_path, task, label_smoothing_factor=0.1), True))


def test_label_smoothing_of_an_encoder_decoder(tmp_path):
    def make():
        model = fb.unpad(tiny("ForSeq2SeqLM", "t5", feed_forward_proj="gated-silu"), method=methods.pop())
        collator = fb.Collator(pad_token_id=0, model=model)
        return small_trainer(tmp_path, "seq2seq", model, collator=collator, label_smoothing_factor=0.1)

    methods = ["groups", "off"]  # Under "auto", few groups would pay on so small a model.
    assert_gains(*observe_training(make))


def test_label_smoothing_over_many_words_needs_no_more_memory_than_stock(tmp_path):
    rows = [{"input_ids": [3 + row] * length, "labels": [3 + row] * length} for row, length in enumerate([128, 9] * 4)]

    def make():
        model = tiny("ForCausalLM", "llama", vocab_size=5000)
        return small_trainer(tmp_path, "causal", model, rows, label_smoothing_factor=0.1)

    assert_gains(*observe_training(make, True))


def class_weighted(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 5.0, 0.2]))


class ClassWeighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        return (class_weighted(outputs, labels), outputs) if return_outputs else class_weighted(outputs, labels)


@pytest.mark.parametrize(
    "arguments", [{"kind": ClassWeighted}, {"extras": {"compute_loss_func": class_weighted}}], ids=["method", "func"]
)
def test_an_own_loss_over_one_output_for_each_row(tmp_path, arguments):
    assert_gains(*observe_training(lambda: small_trainer(tmp_path, "classification", **arguments), True))


def test_a_subclass_of_trainer_that_does_not_touch_the_outputs(tmp_path):
    class OwnLog(transformers.Trainer):
        def log(self, logs, *args):
            super().log(logs | {"run": 1}, *args)

    assert_gains(*observe_training(lambda: small_trainer(tmp_path, "causal", kind=OwnLog)))


@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [(CHECKPOINTING, 2e-5), ({"neftune_noise_alpha": 5.0}, 2e-5), ({"bf16": True}, 0.1)],
    ids=["checkpointing", "NEFTune", "bfloat16"],
)
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_trainers_own_hooks_and_wrappers(tmp_path, monkeypatch, lora, arguments, tolerance):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 would leave "bf16" there for later tests.

    def make():
        model = tiny("ForCausalLM", "llama")
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        return small_trainer(tmp_path, "causal", peft.get_peft_model(model, config) if lora else model, **arguments)

    assert_gains(*observe_training(make), tolerance)


@pytest.mark.parametrize(("task", "call"), [("causal", "evaluate"), ("classification", "predict")])
def test_evaluation_and_prediction(tmp_path, task, call):
    def second_call(trainer):
        def result():
            found = getattr(trainer, call)(trainer.train_dataset)
            return found["eval_loss"] if call == "evaluate" else found.predictions

        assert messages(observe(result)) == []
        return observe(result)

    stock, ours = (small_trainer(tmp_path, task) for _ in range(2))
    fb.attach(ours)
    assert_gains(second_call(stock), second_call(ours))


@pytest.mark.parametrize("force", [False, True], ids=["default", "forced"])
@pytest.mark.parametrize("task", ["causal", "token classification", "classification"])
def test_a_resumed_run_with_dropout_is_the_unbroken_one_bit_for_bit(tmp_path, task, force):
    def weights(checkpoint=None):
        if task == "causal":
            model = tiny("ForCausalLM", "llama", attention_dropout=0.2)
        else:
            head = "ForSequenceClassification" if task == "classification" else "ForTokenClassification"
            model = tiny(head, num_labels=3, hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2)
        arguments = {"num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 2}
        arguments |= {} if checkpoint else {"save_strategy": "steps", "save_steps": 4}
        held_out = datasets.Dataset.from_list(skewed_rows(task, 4))
        trainer = small_trainer(tmp_path, task, model, extras={"eval_dataset": held_out}, **arguments)
        fb.attach(trainer, force=force)
        trainer.train(checkpoint)
        return trained_weights(model)

    assert torch.equal(weights(), weights(str(tmp_path / "checkpoint-4")))


@needs_version_5
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("SFT", {}),
        ("SFT", {"loss_type": "nll"}),
        ("SFT", {"loss_type": "dft"}),
        ("Reward", {}),
        ("DPO", {}),
        ("KTO", {}),
        ("GRPO", {"beta": 0.1, "num_generations": 2, "max_completion_length": 4, "max_steps": 2}),
        ("RLOO", {"num_generations": 2, "max_completion_length": 4, "max_steps": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else value.get("loss_type", ""),
)
def test_trls_trainers_and_their_reference_models(tmp_path, kind, arguments):
    from trl_trainers import trl_trainer

    stock, ours = observe_training(lambda: trl_trainer(tmp_path, kind, **arguments))
    assert_gains(stock, ours, 1e-4)
    if kind not in ("SFT", "Reward"):
        assert ours.computed_without_gradients < 0.9 * stock.computed_without_gradients


@needs_version_5
def test_a_subclass_of_a_trl_trainer_with_its_own_loss_gets_the_stock_logits(tmp_path):
    import trl
    from trl_trainers import trl_trainer

    class AddsMeanLogit(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
            return super().compute_loss(model, inputs, False, num_items_in_batch) + logits.square().mean()

    def make():
        trainer = trl_trainer(tmp_path, "SFT", loss_type="nll")
        trainer.__class__ = AddsMeanLogit
        return trainer

    stock, ours = observe_training(make)
    torch.testing.assert_close(ours.value, stock.value)
    assert ["force=True" in line for line in messages(ours)] == [True]
