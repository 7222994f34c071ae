"""Grouping by length makes no batch that is too narrow for a model of speech."""

import math

import numpy as np
import pytest
import torch
import transformers
from trainer_runs import trainer_of

import fastbatch as fb

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "num_labels": 2}
CONVOLUTIONS = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
EXTRACTOR = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)


def classifier(family="wav2vec2", **changes):
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | CONVOLUTIONS | changes)
    return transformers.AutoModelForAudioClassification.from_config(config)


def clips(short=2560):
    """Every eighth is short."""
    random = np.random.default_rng(0)
    lengths = [4000 + 10 * i if i % 8 else short for i in range(64)]
    return [{"input_values": random.normal(size=n).astype(np.float32), "labels": n % 2} for n in lengths]


@pytest.mark.parametrize(
    ("options", "collator"),
    [
        ({"strategy": "uniform"}, transformers.DataCollatorWithPadding(EXTRACTOR)),
        ({"strategy": "split"}, fb.Collator()),
        ({"max_tokens": 20_000}, fb.Collator()),
    ],
    ids=["uniform", "split", "budget"],
)
def test_short_clips_train_as_long_as_in_random_batches(tmp_path, options, collator):
    def trained(**options):
        arguments = {"per_device_train_batch_size": 8, "num_train_epochs": 1, "learning_rate": 1e-3}
        trainer = trainer_of(tmp_path, classifier(), clips(), collator, **arguments)
        if options:
            fb.attach(trainer, **options)
        assert math.isfinite(trainer.train().training_loss)
        return trainer.state

    found = trained(**options)
    assert found.epoch == 1
    assert "max_tokens" in options or found.global_step == trained().global_step == 8


@pytest.mark.parametrize(
    ("family", "changes", "short", "least"),
    [
        ("hubert", {}, 2560, 3280),
        ("wav2vec2", {"mask_time_length": 3}, 500, 1040),
        ("wavlm", {"mask_time_prob": 0}, 99, 400),
    ],
)
def test_a_loader_pads_to_the_least_width_that_the_model_takes(family, changes, short, least):
    model = classifier(family, **changes).train()
    batch = min(fb.Loader(clips(short), fb.Collator(model=model), 8), key=lambda batch: batch["input_values"].shape[1])
    assert batch["input_values"].shape == (8, least)
    assert model(**batch).loss.isfinite()
    with pytest.raises((ValueError, RuntimeError)):
        model(batch["input_values"][:, :-1])


def test_the_padding_changes_no_clips_logits():
    model = classifier(feat_extract_norm="layer", do_stable_layer_norm=True).eval()
    rows = clips()[::8]
    (batch,) = fb.Loader(rows, fb.Collator(model=model), 8, shuffle=False)
    assert batch["attention_mask"].shape == (8, 3280)
    torch.testing.assert_close(model(**batch).logits, model(**fb.Collator()(rows)).logits)
