"""`attach` acts only inside `train`, `evaluate` and `predict`, and hands no unpadded outputs to a script."""

import io
import pickle

import datasets
import numpy as np
import pytest
import torch
import transformers
from observed_runs import (
    assert_gains,
    assert_same_value,
    gradient_after,
    messages,
    observe,
    observe_training,
    padded_batch,
    small_trainer,
)
from same_runs import skewed_rows
from trainer_runs import TASKS, tiny

import fastbatch as fb

by_default_and_forced = pytest.mark.parametrize("force", [False, True], ids=["default", "forced"])


def causal(**changes):
    return tiny("ForCausalLM", "llama", use_cache=False, **changes)


def traces_in(model):
    """Lists each module's class, attributes and hooks."""
    return [
        (type(part), sorted(vars(part)), [*part._forward_hooks.values(), *part._forward_pre_hooks.values()])
        for part in model.modules()
    ]


class Fails(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        raise KeyboardInterrupt

    on_prediction_step = on_step_end


@by_default_and_forced
@pytest.mark.parametrize("fails", [False, True], ids=["ends", "raises"])
@pytest.mark.parametrize("call", ["train", "evaluate", "predict"])
def test_the_model_is_the_stock_one_before_and_after_each_call(tmp_path, call, fails, force):
    def run(trainer):
        method, arguments = getattr(trainer, call), [] if call == "train" else [trainer.train_dataset]
        if not fails:
            return method(*arguments)
        trainer.add_callback(Fails)
        with pytest.raises(KeyboardInterrupt):
            method(*arguments)

    stock, ours = (small_trainer(tmp_path, "classification") for _ in range(2))
    fb.attach(ours, force=force)
    assert traces_in(ours.model) == traces_in(stock.model)
    run(stock)
    run(ours)
    assert traces_in(ours.model) == traces_in(stock.model)
    assert ours.model.config.to_dict() == stock.model.config.to_dict()
    assert b"fastbatch" not in pickle.dumps(ours.model)
    batch = padded_batch("classification")
    stock_call, our_call = (observe(lambda own=own: own.model(**batch).logits) for own in (stock, ours))
    assert (our_call.computed, our_call.warnings) == (stock_call.computed, [])


def test_an_evaluation_inside_training_does_not_end_the_unpadding(tmp_path):
    held_out = datasets.Dataset.from_list(skewed_rows("causal", 8))
    arguments = {"extras": {"eval_dataset": held_out}, "eval_strategy": "steps", "eval_steps": 1}
    stock, ours = observe_training(lambda: small_trainer(tmp_path, "causal", causal(), **arguments))
    assert_gains(stock, ours)
    assert ours.trained < 0.5 * stock.trained
    assert ours.computed_without_gradients < 0.8 * stock.computed_without_gradients


def test_a_model_that_the_user_unpadded_stays_so_with_its_own_options(tmp_path):
    trainer = small_trainer(tmp_path, "causal", fb.unpad(causal(), keep_logits=False))
    fb.attach(trainer, force=True)
    trainer.train()
    assert trainer.model.train()(**padded_batch("causal")).logits is None
    with pytest.warns(UserWarning, match="force=True"):
        trainer.model(**padded_batch("causal", labels=False))


@pytest.fixture(scope="module")
def stock_and_trained(tmp_path_factory):
    """A tagger that was trained under `attach`, and a stock one with its weights."""
    trainer = small_trainer(tmp_path_factory.mktemp("tagger"), "token classification")
    fb.attach(trainer)
    trainer.train()
    stock = TASKS["token classification"]()
    stock.load_state_dict(trainer.model.state_dict())
    return stock.eval(), trainer.model.eval()


@pytest.mark.filterwarnings("error:fastbatch")
def test_after_training_a_script_reads_what_it_likes(stock_and_trained):
    def script(model):
        batch, inputs = padded_batch("token classification"), padded_batch("token classification", labels=False)
        with torch.no_grad():
            losses = [model(**batch).loss for _ in range(5)]
            tags = model(**batch).logits.argmax(-1).numpy()
            first_tokens = [model.bert(**inputs)[0][:, 0] for _ in range(5)]
            mean = model.bert(**inputs)[0].mean(1)
        return losses, tags, first_tokens, mean, gradient_after(model(**batch).logits.mean(), model)

    torch.testing.assert_close(*map(script, stock_and_trained), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_after_training_static_quantization_observes_only_the_users_rows(stock_and_trained):
    quantization = pytest.importorskip("torch.ao.quantization")

    def calibrated(model):
        model = pickle.loads(pickle.dumps(model))
        layer = model.bert.encoder.layer[0].intermediate
        layer.qconfig = quantization.default_qconfig
        quantization.prepare(model, inplace=True)(**padded_batch("token classification"))
        return layer.dense.activation_post_process.calculate_qparams()

    torch.testing.assert_close(*map(calibrated, stock_and_trained), rtol=0, atol=0)


def test_after_training_the_model_can_be_exported(stock_and_trained):
    stock, ours = stock_and_trained
    inputs = padded_batch("token classification", labels=False)
    assert torch.equal(torch.export.export(ours, (), inputs).module()(**inputs).logits, stock(**inputs).logits)


@pytest.mark.filterwarnings("ignore")
def test_after_training_the_onnx_file_is_the_stock_one(stock_and_trained):
    pytest.importorskip("onnx")
    files, inputs = [io.BytesIO(), io.BytesIO()], padded_batch("token classification", labels=False)
    for model, file in zip(stock_and_trained, files, strict=True):
        torch.onnx.export(model, tuple(inputs.values()), file, dynamo=False)
    assert files[0].getvalue() == files[1].getvalue() != b""


def test_attach_does_not_change_the_hash_that_datasets_takes_of_the_model(tmp_path):
    trainer = small_trainer(tmp_path, "classification")
    trainer.predict(trainer.train_dataset)
    before = datasets.fingerprint.Hasher.hash(trainer.model)
    fb.attach(trainer)
    assert datasets.fingerprint.Hasher.hash(trainer.model) == before
    trainer.predict(trainer.train_dataset)
    assert datasets.fingerprint.Hasher.hash(trainer.model) == before


def test_a_tagger_with_compute_metrics_gains_in_training_and_warns_of_nothing(tmp_path):
    def metrics(prediction):
        seen.append(prediction.predictions)
        return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}

    def make():
        held_out = datasets.Dataset.from_list(skewed_rows("token classification", 8))
        extras = {"compute_metrics": metrics, "eval_dataset": held_out}
        return small_trainer(tmp_path, "token classification", extras=extras, eval_strategy="epoch")

    seen = []
    assert_gains(*observe_training(make, True))
    np.testing.assert_allclose(seen[1], seen[0], atol=1e-4)


def test_predictions_for_each_token_are_the_stock_ones_at_padded_places_too(tmp_path):
    stock, ours = (small_trainer(tmp_path, "token classification") for _ in range(2))
    fb.attach(ours)
    expected, found = (observe(lambda own=own: own.predict(own.train_dataset).predictions) for own in (stock, ours))
    assert_same_value(expected, found)
    assert messages(found) == []
