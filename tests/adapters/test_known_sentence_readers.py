"""sentence-transformers' pooling, `encode`, `predict` and losses gain with no override, and others get stock values."""

import copy

import peft
import pytest
import torch
from observed_runs import (
    assert_gains,
    assert_keeps_padding,
    assert_same_value,
    observe,
    observe_call,
    observe_training,
    trained_weights,
)
from trainer_runs import VERSION_5

import fastbatch as fb

if not VERSION_5:
    pytest.skip("sentence-transformers is run on transformers 5", allow_module_level=True)
import sentence_transformers as st
from sentence_trainers import PAIRS, SCORED, TRIPLETS, saved_model, sentence_trainer
from sentence_transformers.sentence_transformer import losses, modules

TEXTS = list(PAIRS["anchor"])


def embedder(*later_modules):
    return st.SentenceTransformer(modules=[modules.Transformer(saved_model().name), *later_modules], device="cpu")


def encode(model, **arguments):
    return model.encode(TEXTS, convert_to_tensor=True, **arguments)


def with_dropout(trainer):
    for part in trainer.model.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.2
    return trainer


def trainer_with(folder, rows, make_loss, **arguments):
    usual = sentence_trainer(folder, "in-batch negatives", **arguments)
    return st.SentenceTransformerTrainer(usual.model, usual.args, rows.take(16), loss=make_loss(usual.model))


@pytest.mark.parametrize("mode", ["cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_encode_with_each_pooling(mode):
    def make():
        return embedder(modules.Pooling(16, mode), modules.Dense(16, 8), modules.Normalize())

    assert_gains(*observe_call(make, encode))


def test_encode_of_each_real_tokens_embedding():
    def token_embeddings(model):
        return torch.cat(model.encode(TEXTS, output_value="token_embeddings"))

    assert_same_value(*observe_call(lambda: embedder(modules.Pooling(16)), token_embeddings))


def test_encode_of_all_outputs_gives_the_stock_ones_at_padded_places_too():
    def token_embeddings(model):
        return torch.cat([row["token_embeddings"] for row in model.encode(TEXTS, output_value=None)])

    assert_same_value(*observe_call(lambda: embedder(modules.Pooling(16)), token_embeddings))


def test_a_script_that_calls_the_model_gets_the_stock_token_embeddings():
    def plain_mean(model):
        return model(model.preprocess(TEXTS))["token_embeddings"].mean(1)

    assert_same_value(*observe_call(lambda: embedder(modules.Pooling(16)), plain_mean))


class PlainMean(torch.nn.Module):
    def forward(self, features):
        return {**features, "sentence_embedding": features["token_embeddings"].mean(1)}


@pytest.mark.parametrize(
    ("later_modules", "unknown"),
    [(lambda: [PlainMean()], "PlainMean"), (lambda: [modules.CNN(16, 4, [3]), modules.Pooling(4)], "CNN")],
    ids=["an own pooling", "a convolution"],
)
def test_a_module_that_reads_padded_places_gets_the_stock_ones(later_modules, unknown):
    assert_keeps_padding(*observe_call(lambda: embedder(*later_modules()), encode), unknown)


def test_pooling_after_a_soft_prompt_has_no_mask_and_so_gets_the_stock_padded_places():
    def make():
        model, config = embedder(modules.Pooling(16)), peft.PromptTuningConfig(num_virtual_tokens=3)
        config.task_type = "FEATURE_EXTRACTION"
        model[0].model = peft.get_peft_model(model[0].model, config)
        return model

    assert_same_value(*observe_call(make, encode))


def test_a_cross_encoders_predict():
    def scores(model):
        return model.predict([(text, "a") for text in TEXTS], convert_to_tensor=True)

    assert_gains(*observe_call(lambda: st.CrossEncoder(saved_model().name, device="cpu"), scores))


def ranking(model):
    return losses.MultipleNegativesRankingLoss(model)


def cached_ranking(model):
    return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)


def cached_guided(model):
    return losses.CachedGISTEmbedLoss(model, copy.deepcopy(model), temperature=0.1, mini_batch_size=4)


# name: (the rows, the loss of a model)
LOSSES = {
    "ranking": (TRIPLETS, ranking),
    "cached ranking": (PAIRS, cached_ranking),
    "guided": (PAIRS, lambda model: losses.GISTEmbedLoss(model, copy.deepcopy(model), temperature=0.1)),
    "cached guided": (PAIRS, cached_guided),
    "Matryoshka": (PAIRS, lambda model: losses.MatryoshkaLoss(model, ranking(model), [16, 8])),
    "cached Matryoshka": (PAIRS, lambda model: losses.MatryoshkaLoss(model, cached_ranking(model), [16, 8])),
    "CoSENT": (SCORED, losses.CoSENTLoss),
    "contrastive": (SCORED, losses.ContrastiveLoss),
    "triplet": (TRIPLETS, losses.TripletLoss),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(tmp_path, name):
    assert_gains(*observe_training(lambda: trainer_with(tmp_path, *LOSSES[name])), 1e-4)


@pytest.mark.parametrize("case", ["cross", "cross, cached"])
def test_a_cross_encoders_losses(tmp_path, case):
    assert_gains(*observe_training(lambda: sentence_trainer(tmp_path, case, max_steps=2)))


def test_a_loss_over_inner_layers_gives_the_stock_update(tmp_path):
    def adaptive(model):
        return losses.AdaptiveLayerLoss(model, ranking(model))

    assert_same_value(*observe_training(lambda: trainer_with(tmp_path, PAIRS, adaptive)), 1e-4)


class LateInteraction(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, columns, labels):
        queries, documents = (self.model(column)["token_embeddings"] for column in columns)
        scores = torch.einsum("aqh,bdh->abqd", queries, documents).amax(3).mean(2)
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))


@pytest.mark.parametrize("wrapped", [False, True], ids=["alone", "in a dict"])
def test_an_own_loss_over_token_embeddings_keeps_the_padding(tmp_path, wrapped):
    def make():
        trainer = sentence_trainer(tmp_path, "dict" if wrapped else "in-batch negatives")
        if not wrapped:
            return trainer_with(tmp_path, PAIRS, LateInteraction)
        rows = type(trainer.train_dataset)(pairs=PAIRS.take(16))
        loss = {"pairs": LateInteraction(trainer.model)}
        return st.SentenceTransformerTrainer(trainer.model, trainer.args, rows, loss=loss)

    assert_keeps_padding(*observe_training(make), "LateInteraction")


@pytest.mark.parametrize("make_loss", [cached_ranking, cached_guided])
def test_both_passes_of_a_cached_loss_draw_the_same_dropout_in_each_step(tmp_path, make_loss):
    def make():
        trainer = with_dropout(trainer_with(tmp_path, PAIRS, make_loss))
        trainer.eval_dataset, trainer.args.eval_strategy, trainer.args.eval_steps = PAIRS.take(4), "steps", 1
        fb.attach(trainer)
        return trainer

    run = observe(make().train)
    first_passes = {(tokens, total) for needs_gradient, tokens, total in run.activations if not needs_gradient}
    second_passes = {(tokens, total) for needs_gradient, tokens, total in run.activations if needs_gradient}
    assert second_passes
    assert second_passes <= first_passes
    assert run.warnings == []


@pytest.mark.parametrize("case", ["in-batch negatives", "cached"])
def test_a_resumed_run_with_dropout_is_the_unbroken_one_bit_for_bit(tmp_path, case):
    def weights(checkpoint=None):
        saving = {} if checkpoint else {"save_strategy": "steps", "save_steps": 3}
        trainer = with_dropout(sentence_trainer(tmp_path, case, max_steps=5, **saving))
        fb.attach(trainer)
        trainer.train(checkpoint)
        return trained_weights(trainer.model)

    assert torch.equal(weights(), weights(str(tmp_path / "checkpoint-3")))
