"""Images, sound, boxes and chats through Trainer."""

import datasets
import pytest
import torch
import transformers
from multimodal import processor_of, rows_with_images, sounds, vision_model, wav2vec2, whisper
from toys import Stream
from trainer_runs import VERSION_5, tiny, trainer_of, weights_of
from unpadded_runs import inputs_of, logged_lines

import fastbatch as fb

NEEDS_5 = pytest.mark.skipif(not VERSION_5, reason="these processors need torchvision under transformers 4")


def with_images(family):
    rows = rows_with_images(family, (1, 0, 2, 1, 0, 0, 3), return_tensors="np")
    rows = [{name: own if "pixel" in name or "grid" in name else own[0] for name, own in row.items()} for row in rows]
    return vision_model(family), rows, fb.CausalLMCollator(processor_of(family)[0], pad_to_multiple_of=4)


def for_whisper():
    features = [wave.reshape(80, 100) for wave in map(torch.randn, [8000] * 7)]
    rows = [{"input_features": own, "labels": [3, *range(5, 6 + i), 2]} for i, own in enumerate(features)]
    return whisper(100), rows, fb.Collator(pad_to_multiple_of=32)


def test_the_line_says_that_whispers_decoder_is_unpadded(tmp_path):
    with logged_lines() as lines:
        fb.attach(trainer := trainer_of(tmp_path, *for_whisper(), learning_rate=0.001))
        trainer.train()
    assert 'unpadded by "groups"' in lines[-1]


def for_wav2vec2(norm):
    waves = sounds(*range(400, 1100, 100))
    return (
        wav2vec2(norm),
        [{"input_values": own, "labels": [4] * (1 + i)} for i, own in enumerate(waves)],
        fb.Collator(),
    )


def with_boxes():
    rows = [{"input_ids": [5] * n, "bbox": [[i, i, 9, 9] for i in range(n)], "labels": [1] * n} for n in range(1, 8)]
    return tiny("ForTokenClassification", "layoutlm", "eager"), rows, fb.Collator(pad_token_id=0, pad_to_multiple_of=8)


TASKS = [
    pytest.param(lambda: with_images("qwen2_vl"), marks=NEEDS_5, id="Qwen2-VL"),
    pytest.param(lambda: with_images("llava"), marks=NEEDS_5, id="LLaVA"),
    pytest.param(for_whisper, id="Whisper"),
    pytest.param(lambda: for_wav2vec2("layer"), id="wav2vec2"),
    pytest.param(with_boxes, id="LayoutLM"),
]


@pytest.mark.parametrize("options", [{}, {"strategy": "uniform"}, {"strategy": "split", "micro_batches": 2}], ids=str)
@pytest.mark.parametrize("task", TASKS)
def test_it_trains_as_on_one_batch_and_each_row_has_its_own_logits(tmp_path, task, options):
    model, rows, collator = task()
    arguments = {"per_device_train_batch_size": 7, "num_train_epochs": 1, "learning_rate": 0.001}
    trainer, before = trainer_of(tmp_path, model, rows, collator, **arguments), weights_of(model)
    fb.attach(trainer, **options)
    with torch.no_grad():
        expected = model.eval()(**collator(rows)).loss.item()
    for part in model.modules():  # Dropout, in all its forms, is off.
        part.train = lambda mode=True, own=part: own
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)
    assert not torch.equal(weights_of(model), before)
    together = model(**collator(rows)).logits
    for row, found in zip(rows, together, strict=True):
        alone = model(**collator([row])).logits[0]
        real = len(row.get("input_ids", alone)) if "input_features" not in row else len(row["labels"]) - 1
        torch.testing.assert_close(found[:real], alone[:real], atol=1e-4, rtol=1e-4)
    # Trainer cannot join these outputs, with or without fastbatch.
    ignored = ["cache", "past_key_values", "image_outputs"]
    assert len(trainer.predict(rows, ignored).label_ids) == 7


@NEEDS_5
@pytest.mark.parametrize("family", ["qwen2_vl", "llava"])
def test_a_budget_counts_image_tokens_and_the_model_names_them(tmp_path, family):
    model, rows, _ = with_images(family)
    trainer, budget = trainer_of(tmp_path, model, rows, fb.CausalLMCollator(pad_token_id=0)), fb.lengths_of(rows).max()
    fb.attach(trainer, max_tokens=budget)
    batches = list(trainer.get_train_dataloader())
    assert max(batch["input_ids"].numel() for batch in batches) == budget
    assert sum(batch["input_ids"].eq(model.config.image_token_id).sum() for batch in batches) > 20
    assert not any(batch["labels"].eq(model.config.image_token_id).any() for batch in batches)


@pytest.mark.parametrize("strategy", ["unpadded", "uniform"])
def test_the_trainers_model_says_that_it_wants_no_mask(tmp_path, strategy):
    trainer = trainer_of(tmp_path, *for_wav2vec2("group"))
    fb.attach(trainer, strategy=strategy)
    assert all(batch.keys() == {"input_values", "labels"} for batch in trainer.get_train_dataloader())


@pytest.mark.parametrize("collator", [fb.CausalLMCollator(pad_token_id=0), fb.PackingCollator(capacity=8)])
def test_a_loss_mask_is_no_unused_column_and_does_not_reach_the_model(tmp_path, collator):
    rows = [{"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}] * 4
    trainer = trainer_of(tmp_path, tiny("ForCausalLM", "llama"), rows, collator)
    fb.attach(trainer, seed=1)
    for batch in (*trainer.get_train_dataloader(), *trainer.get_eval_dataloader(rows)):
        assert set(batch["labels"].flatten().tolist()) == {-100, 7, 8}
        assert "completion_mask" not in batch


def test_flattening_numbers_rows_as_hugging_face_does():
    rows = [{"input_ids": [5] * n} for n in (2, 1, 3)]
    expected = transformers.DataCollatorWithFlattening(return_seq_idx=True)(rows)["seq_idx"]
    torch.testing.assert_close(fb.PackingCollator(return_seq_idx=True)(rows)["seq_idx"], expected)


@pytest.mark.parametrize(
    "hold", [list, tuple, Stream, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()]
)
def test_it_holds_in_the_loaders_that_a_trainer_keeps(tmp_path, hold):
    rows, model = [{"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}] * 4, tiny("ForCausalLM", "llama")
    trainer = trainer_of(tmp_path, model, hold(rows), fb.CausalLMCollator(pad_token_id=0), max_steps=1)
    fb.attach(trainer)
    with inputs_of(model, lambda _, batch: batch) as seen:
        trainer.train(), trainer.evaluate(hold(rows))
    labelled = [inputs for inputs in seen if "labels" in inputs]
    assert {label for inputs in labelled for label in inputs["labels"].flatten().tolist()} == {-100, 7, 8}
    assert not any("completion_mask" in inputs for inputs in seen)
