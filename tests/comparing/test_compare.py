"""The rows and verdicts of `compare`'s table, and what it refuses."""

import functools
import itertools
from types import MethodType

import pytest
import torch
import transformers
from compared_trainers import DROPOUT, ROWS, causal, classifier
from data_parallel import on_two_devices, use_two_devices
from same_runs import skewed_rows
from toys import Stream
from trainer_runs import VERSION_5, tiny, trainer_of, weights_of

import fastbatch as fb
from fastbatch.models.running.method import Method

# A model whose tokens cost enough for a step to be worth cutting.
WIDE = {"hidden_size": 128, "intermediate_size": 512}


def test_its_table_has_each_strategy_whose_line_runs(tmp_path):
    comparison = fb.compare(causal(tmp_path), steps=2)
    found = comparison.to_dict()
    strategies = found["strategies"]
    # transformers 4 divides by a count that has each row's first label too, which nothing predicts.
    gradients = {"stock": True, "unpadded": True, "split": VERSION_5, "uniform": False, "token budget": False}
    assert {name: own["stock_gradient"] for name, own in strategies.items()} == gradients | {"packing": False}
    assert found["fastest"] == max(strategies, key=lambda name: strategies[name]["tokens_per_second"])
    assert strategies[found["fastest_with_stock_gradient"]]["stock_gradient"]
    assert strategies["stock"]["padding"] > strategies["unpadded"]["padding"]
    for name, own in strategies.items():
        assert name in repr(comparison) and own["code"] in repr(comparison)
        exec(own["code"], {"fb": fb, "trainer": (trainer := causal(tmp_path, max_steps=1))})
        assert trainer.train().global_step == 1


def test_the_verdict_on_a_gradient_is_measured(tmp_path):
    """Under accumulation the stock trainer averages its batches' means, and "split" takes the mean of all labels."""
    for accumulated in (1, 2):
        model, rows = tiny("ForTokenClassification", num_labels=3, **DROPOUT), skewed_rows("token classification")
        trainer = trainer_of(
            tmp_path, model, rows, per_device_train_batch_size=5, gradient_accumulation_steps=accumulated
        )
        trainer.model_accepts_loss_kwargs = False
        found = fb.compare(trainer, steps=1).to_dict()
        stock, unpadded, split, uniform = (
            found["strategies"][name] for name in ("stock", "unpadded", "split", "uniform")
        )
        assert stock["distance"] == 0 < unpadded["distance"] < 1e-5
        assert (split["distance"] < 1e-5, split["stock_gradient"]) == (accumulated == 1,) * 2
        assert uniform["distance"] > 0.1 > found["half_precision_distance"] > 1e-3


@pytest.mark.usefixtures("no_plans")
def test_runs_that_get_other_batches_have_no_verdict(tmp_path):
    words = itertools.count()

    def collator(rows):
        batch = fb.Collator(pad_token_id=0)(rows)
        batch["input_ids"][:, 0] = 3 + next(words) % 57
        return batch

    comparison = fb.compare(classifier(tmp_path, collator=collator), steps=1)
    for row in comparison.to_dict()["strategies"].values():
        assert row["tokens_per_second"] and row["distance"] is None and row["stock_gradient"] is None
    assert "two runs got other batches" in repr(comparison)


@pytest.mark.parametrize("alpha", [5, 5.0])
def test_neftunes_noise_is_no_part_of_the_distance(tmp_path, alpha):
    found = fb.compare(classifier(tmp_path, neftune_noise_alpha=alpha), steps=1).to_dict()["strategies"]
    assert found["unpadded"]["distance"] < 1e-5 > found["split"]["distance"]


@pytest.mark.usefixtures("no_plans")
def test_an_unpadded_gradient_that_is_wrong_is_not_called_stock(tmp_path, monkeypatch):
    def scatter(self, backbone, line, guard=None):
        output = stock(self, backbone, line, guard)
        output.last_hidden_state = output.last_hidden_state * (1.1 if torch.is_grad_enabled() else 1)
        return output

    stock = Method.scatter
    trainer = trainer_of(tmp_path, tiny("ForCausalLM", "llama"), skewed_rows("causal"), per_device_train_batch_size=8)
    monkeypatch.setattr(Method, "scatter", scatter)
    unpadded = fb.compare(trainer, steps=1).to_dict()["strategies"]["unpadded"]
    assert unpadded["distance"] > 0.01 and unpadded["stock_gradient"] is False


@pytest.mark.parametrize("half", ["autocast", "weights"])
def test_in_half_precision_rounding_alone_is_the_measure(tmp_path, monkeypatch, half):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 would leave it set for later tests.
    model = tiny("ForCausalLM", "llama").to(torch.bfloat16 if half == "weights" else torch.float32)
    trainer = trainer_of(tmp_path, model, skewed_rows("causal"), bf16=half == "autocast")
    comparison = fb.compare(trainer, steps=1)
    found = comparison.to_dict()
    assert 1e-3 < found["half_precision_distance"] < 0.1
    assert f"Half precision alone gives {found['half_precision_distance']:.1e}" in repr(comparison)
    assert [found["strategies"][name]["stock_gradient"] for name in ("unpadded", "uniform")] == [True, False]


@pytest.mark.usefixtures("no_plans")
def test_under_data_parallel_in_bfloat16_each_replica_runs_its_own_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    use_two_devices(monkeypatch)
    trainer, passes = on_two_devices(classifier(tmp_path, skewed_rows(), bf16=True)), []
    trainer.model.classifier.register_forward_hook(
        lambda layer, _, output: passes.append((getattr(layer, "_is_replica", False), output.dtype))
    )
    trainer.train()
    (stock,) = set(passes)
    passes.clear()
    trainer.model_wrapped = trainer.model
    strategies = fb.compare(trainer, steps=1).to_dict()["strategies"]
    assert strategies["unpadded"]["stock_gradient"]
    assert max(set(passes), key=passes.count) == stock and stock[0]


@pytest.mark.skipif(not VERSION_5, reason="transformers 4 applies Liger as the trainer is made")
def test_every_row_runs_liger_if_the_trainer_would(tmp_path, monkeypatch):
    def apply_liger(model, _):
        @functools.wraps(type(model).forward)
        def fused(self, **inputs):
            used.add(self)
            return type(self).forward(self, **inputs)

        model.forward = MethodType(fused, model)

    monkeypatch.setattr(transformers.trainer, "apply_liger_kernel", apply_liger)
    trainer, used = causal(tmp_path), set()
    trainer.args.use_liger_kernel = True
    strategies = fb.compare(trainer, steps=1).to_dict()["strategies"]
    assert len(used) >= len(strategies) and all(row["tokens_per_second"] for row in strategies.values())
    assert "forward" not in vars(trainer.model)


@pytest.mark.usefixtures("no_plans")
def test_running_out_of_memory_is_a_row(tmp_path, monkeypatch):
    def allocating(hidden, inplace=False):
        if hidden.numel() > most:
            torch.empty(1 << 60, dtype=torch.uint8)
        return silu(hidden)

    # Only the padded batch is too large.
    most, silu = 16 * 24 * 119, torch.nn.functional.silu
    monkeypatch.setattr(torch.nn.functional, "silu", allocating)
    arguments = {"per_device_train_batch_size": 24, "auto_find_batch_size": True}
    trainer = trainer_of(tmp_path, tiny("ForCausalLM", "llama"), skewed_rows("causal"), **arguments)
    before, comparison = weights_of(trainer.model), fb.compare(trainer, steps=1)
    strategies = comparison.to_dict()["strategies"]
    assert (strategies["stock"]["note"], strategies["stock"]["tokens_per_second"]) == ("out of memory", None)
    assert strategies["unpadded"]["tokens_per_second"] and "out of memory" in repr(comparison), comparison
    assert weights_of(trainer.model).equal(before)
    most = 0
    assert "No strategy ran" in repr(fb.compare(trainer, steps=1))


def test_a_loss_that_is_no_mean_loses_its_gradient_when_split(tmp_path):
    class Contrastive(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(**inputs).logits
            return (logits @ logits.T).logsumexp(-1).mean()

    trainer = trainer_of(
        tmp_path, tiny("ForSequenceClassification", num_labels=3, **WIDE), skewed_rows(), kind=Contrastive
    )
    strategies = fb.compare(trainer, steps=1).to_dict()["strategies"]
    assert strategies["unpadded"]["stock_gradient"] and not strategies["split"]["stock_gradient"]


def test_batch_normalization_changes_a_split_gradient_and_a_failure_is_a_row(tmp_path):
    rows = [*ROWS[:15], {"input_ids": [5] * 120, "labels": 0}]
    trainer = classifier(tmp_path, rows, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer.model.classifier = torch.nn.Sequential(torch.nn.BatchNorm1d(16), trainer.model.classifier)
    comparison = fb.compare(trainer, steps=2)
    strategies = comparison.to_dict()["strategies"]
    assert not strategies["split"]["stock_gradient"] and strategies["uniform"]["tokens_per_second"]
    assert "more than 1 value per channel" in strategies["token budget"]["note"] and "failed" in repr(comparison)
    with pytest.warns(UserWarning, match="batch normalization"):
        fb.attach(trainer, strategy="split")


def test_packing_keeps_the_labels_and_the_tokens_of_a_step(tmp_path, tokenizer_of):
    def packing(rows, collator):
        trainer = trainer_of(tmp_path, tiny("ForCausalLM", "llama"), rows, collator)
        return fb.compare(trainer, steps=1).to_dict()["strategies"].get("packing", {}).get("code")

    stock = transformers.DataCollatorForLanguageModeling(tokenizer_of("bert"), mlm=False)
    rows = [{"input_ids": [5] * 20, "attention_mask": [1] * 10 + [0] * 10}] * 8
    assert "batch_size=2" in packing(rows, stock)
    assert packing([row | {"labels": [-100] * 20} for row in rows], stock) is None


def test_what_it_cannot_serve_is_refused(tmp_path):
    with pytest.raises(TypeError, match="not Linear"):
        fb.compare(torch.nn.Linear(1, 1))
    sharded = classifier(tmp_path)
    sharded.is_fsdp_enabled = True
    for trainer, steps, message in (
        (classifier(tmp_path), 0, "steps"),
        (classifier(tmp_path, None), 1, "train_dataset"),
        (classifier(tmp_path, Stream(ROWS), max_steps=1), 1, "a list of"),
        (sharded, 1, "one process"),
    ):
        with pytest.raises(ValueError, match=message):
            fb.compare(trainer, steps)
