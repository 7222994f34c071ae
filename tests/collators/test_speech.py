import numpy as np
import pytest
import torch
import transformers
from multimodal import sounds, wav2vec2, whisper, word_tokenizer

import fastbatch as fb

WAVES = sounds(4000, 2500, 3333)


def features(*frames, bins=80):
    return [{"input_features": np.random.default_rng(n).random((bins, n), np.float32)} for n in frames]


def test_a_decoder_gets_its_start_token_once():
    model = whisper(100)
    rows = [row | {"labels": own} for row, own in zip(features(100, 100), ([3, 10, 11, 2], [12, 2]), strict=True)]
    for given in (rows, fb.Table(rows).__getitems__([0, 1])):
        batch = fb.Collator(pad_token_id=0, padding_side="left", model=model)(given)
        assert batch["labels"].tolist() == [[10, 11, 2], [12, 2, -100]]
        assert batch["decoder_input_ids"].tolist() == [[3, 10, 11], [3, 12, 2]]
    alone = {name: batch[name] for name in ("input_features", "labels")}
    torch.testing.assert_close(model.eval()(**batch).logits, model(**alone).logits)


def test_whispers_processor_gives_the_batch_of_its_recipe():
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    pairs = zip(WAVES, ["one", "two more words", ""], strict=True)
    rows = [processor(audio=wave, text=text, sampling_rate=16000, return_tensors="pt") for wave, text in pairs]
    batch = fb.Collator(processor, pad_to_multiple_of=7)(rows)
    assert batch.keys() == {"input_features", "labels"}
    assert torch.equal(batch["input_features"], torch.cat([row["input_features"] for row in rows]))
    assert [own[own >= 0].tolist() for own in batch["labels"]] == [row["labels"][0, 1:].tolist() for row in rows]


@pytest.mark.parametrize(("bins", "frames", "model"), [(80, 1500, None), (128, 3000, None), (7, 33, whisper(100))])
def test_features_of_a_fixed_size_are_left_alone(bins, frames, model):
    rows = features(frames, frames, bins=bins)
    batch = fb.Collator(pad_to_multiple_of=32, model=model)(rows)
    assert batch.keys() == {"input_features"}
    assert np.array_equal(batch["input_features"], [row["input_features"] for row in rows])


def test_features_are_padded_along_time_whichever_axis_that_is():
    batch = fb.Collator()(features(120, 77))
    assert (batch["input_features"].shape, batch["attention_mask"].sum(1).tolist()) == ((2, 80, 120), [120, 77])
    collator = fb.Collator(pad_to_multiple_of=32)
    collator([{"input_features": np.ones((n, 100))} for n in (5, 9)])
    assert collator([{"input_features": np.ones((80, 100))}])["input_features"].shape == (1, 96, 100)


@pytest.mark.parametrize("multiple", [None, 320])
@pytest.mark.parametrize(
    "changes", [{}, {"return_attention_mask": True, "padding_value": -1.0, "padding_side": "left"}]
)
def test_waveforms_and_ctc_labels_are_padded_as_the_processor_pads_them(changes, multiple):
    processor = transformers.Wav2Vec2Processor.from_pretrained("facebook/wav2vec2-base-960h")
    vars(processor.feature_extractor).update(changes)
    rows = [{"input_values": wave} for wave in WAVES]
    expected = dict(processor.feature_extractor.pad(rows, pad_to_multiple_of=multiple, return_tensors="pt"))
    text = processor.tokenizer(
        ["A CAT", "I", "TWO DOGS"], padding=True, pad_to_multiple_of=multiple, return_tensors="pt"
    )
    labelled = [row | {"labels": own[own > 0]} for row, own in zip(rows, text["input_ids"], strict=True)]
    found = fb.Collator(processor, pad_to_multiple_of=multiple)(labelled)
    assert torch.equal(found.pop("labels"), text["input_ids"].masked_fill(text["attention_mask"] == 0, -100))
    torch.testing.assert_close(dict(found), expected, check_dtype=False)
    assert fb.Collator(processor.feature_extractor)(rows).keys() == expected.keys()


@pytest.mark.parametrize("norm", ["group", "layer"])
def test_a_model_says_whether_it_wants_a_mask(norm):
    batch = fb.Collator(model=wav2vec2(norm))([{"input_values": wave} for wave in WAVES])
    assert ("attention_mask" in batch) == (norm == "layer")


def test_features_with_time_first_are_padded_as_their_extractor_pads_them():
    extractor = transformers.SeamlessM4TFeatureExtractor()
    rows = [{"input_features": extractor(wave, sampling_rate=16000)["input_features"][0]} for wave in WAVES]
    expected = dict(extractor.pad(rows, return_tensors="pt"))
    torch.testing.assert_close(dict(fb.Collator(extractor)(rows)), expected, check_dtype=False)


def test_clips_among_tokens_are_joined_and_their_placeholders_get_no_labels():
    tokenizer = word_tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(), tokenizer)
    texts, options = ["a <|AUDIO|> b <|AUDIO|>", "c d", "<|AUDIO|> e"], {"sampling_rate": 16000, "return_tensors": "pt"}
    rows = [
        processor(text=text, audio=own, **options)
        for text, own in zip(texts, (WAVES[:2], None, WAVES[2:]), strict=True)
    ]
    expected = dict(processor(text=texts, audio=WAVES, padding=True, **options))
    batch = fb.CausalLMCollator(processor)(rows)
    assert batch.pop("labels").ne(-100).sum() == expected["attention_mask"].sum() - expected["input_ids"].eq(12).sum()
    torch.testing.assert_close(dict(batch), expected, check_dtype=False)


def test_what_a_row_has_for_each_label_loses_the_start_token_too():
    labels = [3, 10, 11, 2], [3, 2]
    rows = [{"labels": own, "weight": [*map(float, own)], "decoder_attention_mask": [1] * len(own)} for own in labels]
    batch = fb.Collator(model=whisper(100))([a | b for a, b in zip(rows, features(100, 100), strict=True)])
    assert torch.equal(batch["weight"], batch["labels"].clamp(min=0).float())
    assert torch.equal(batch["decoder_attention_mask"], batch["labels"].ge(0).long())
