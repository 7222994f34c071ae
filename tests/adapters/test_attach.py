import logging

import datasets
import numpy as np
import pytest
import samples
import torch
import transformers
from toys import Recorder, Stream, named_rows
from trainer_runs import VERSION_5, task_rows, tiny, trainer_of, weights_of
from unpadded_runs import inputs_of

import fastbatch as fb

ROWS = named_rows(30)


def trained(folder, rows=ROWS, options=None, **arguments):
    trainer = trainer_of(folder, Recorder(), rows, **arguments)
    fb.attach(trainer, **options or {"strategy": "uniform"})
    trainer.train()
    return trainer


def test_it_logs_its_plan_once_and_reads_only_the_used_columns_buffers(tmp_path, caplog):
    given = []

    def collator(rows):
        batch = fb.Collator(pad_token_id=0)(rows)
        given.append((sorted(batch), "data" in vars(rows)))
        return batch

    trainer = trainer_of(tmp_path, Recorder(), ROWS, collator)
    with caplog.at_level(logging.INFO, "fastbatch"):
        fb.attach(trainer, strategy="uniform")
        given.clear()  # Another library's collator is tried on two rows.
        trainer.train()
    line, of_own_loss = [record.message for record in caplog.records if record.name == "fastbatch"]
    assert "30 rows in 8 batches; padding" in line
    assert "class weights can cancel" in of_own_loss
    assert given == [(["attention_mask", "input_ids", "labels"], False)] * 16


@pytest.mark.parametrize(
    "dataset",
    [
        fb.Table(ROWS),
        tuple(ROWS),
        torch.utils.data.Subset(ROWS, range(30)),
        datasets.Dataset.from_list(ROWS).with_transform(dict),
    ],
)
def test_every_kind_of_dataset_trains_alike(tmp_path, dataset):
    assert torch.equal(weights_of(trained(tmp_path, dataset).model), weights_of(trained(tmp_path).model))


def test_it_honours_the_trainers_arguments(tmp_path):
    arguments = {"dataloader_num_workers": 1, "dataloader_prefetch_factor": 3, "dataloader_persistent_workers": True}
    trainer = trained(tmp_path, data_seed=5, dataloader_drop_last=True, **arguments)
    loader, sampler = trainer.get_train_dataloader(), fb.BatchSampler(fb.lengths_of(ROWS), 4, seed=5, drop_last=True)
    assert (loader.num_workers, loader.prefetch_factor, loader.persistent_workers) == (1, 3, True)
    assert trainer.model.seen == [*sampler, *sampler]
    assert trained(tmp_path, seed=6).model.seen[:8] == list(fb.BatchSampler(fb.lengths_of(ROWS), 4, seed=6))
    trainer = trainer_of(tmp_path, Recorder(), ROWS, remove_unused_columns=False)
    fb.attach(trainer, strategy="uniform")
    assert "unused" in next(iter(trainer.get_train_dataloader()))


@pytest.mark.parametrize(("accumulated", "pieces"), [(1, None), (1, 3), (2, None), (2, 5)])
def test_split_changes_nothing_but_the_padding(tmp_path, accumulated, pieces):
    def run(**options):
        arguments = {"per_device_train_batch_size": 7, "gradient_accumulation_steps": accumulated, "logging_steps": 2}
        saving = {
            "save_strategy": "steps",
            "save_steps": 3,
            "lr_scheduler_type": "linear",
            "include_num_input_tokens_seen": "non_padding",
        }
        return trained(tmp_path / options["strategy"], options=options, **arguments, **saving)

    random, split = run(strategy="random"), run(strategy="split", **{"micro_batches": pieces} if pieces else {})
    torch.testing.assert_close(weights_of(split.model), weights_of(random.model))
    for ours, theirs in zip(split.state.log_history[:-1], random.state.log_history[:-1], strict=True):
        for name in ("step", "epoch", "learning_rate", "loss", "num_input_tokens_seen"):
            assert ours[name] == pytest.approx(theirs[name], abs=2e-4)
    assert {path.name for path in (tmp_path / "split").iterdir()} == {
        path.name for path in (tmp_path / "random").iterdir()
    }
    assert sum(map(len, split.model.seen[: pieces or accumulated])) == 7 * accumulated


def test_attaching_again_replaces_the_first_and_training_again_starts_over(tmp_path):
    trainer = trainer_of(tmp_path, Recorder(), ROWS)
    fb.attach(trainer, strategy="split")
    fb.attach(trainer, strategy="uniform")
    trainer.train()
    assert torch.equal(weights_of(trainer.model), weights_of(trained(tmp_path).model))
    trainer.train()
    assert trainer.model.seen[:16] == trainer.model.seen[16:]


@pytest.mark.parametrize(
    ("collator", "arguments", "options", "message"),
    [
        (None, {"accelerator_config": {"split_batches": True}}, {"seed": 1}, "split_batches"),
        (None, {}, {"sampler": fb.BatchSampler([1], 1)}, "The sampler has 1 rows"),
        (None, {}, {"sampler": fb.PackingSampler([1] * 30, 64)}, "capacity 64"),
        (
            fb.Collator(pad_token_id=0, pad_to_multiple_of=8),
            {},
            {"sampler": fb.BatchSampler([1] * 30, max_tokens=9)},
            "1 in the sampler and 8",
        ),
        (fb.Collator(pad_token_id=0, padding="max_length", max_length=50), {}, {"max_tokens": 99}, "exceed max_tokens"),
        (None, {"gradient_accumulation_steps": 4}, {"strategy": "split", "micro_batches": 2}, "at least 4"),
        (
            None,
            {"dataloader_drop_last": True, "per_device_train_batch_size": 31},
            {"seed": 1},
            "All 30 rows would be dropped",
        ),
        (None, {}, {"column": "ids"}, "column 'ids' is missing"),
        (None, {}, {"rank": 1}, "no option 'rank'"),
        (None, {}, {"balance_ranks": True, "strategy": "uniform"}, "leave out one of the two"),
        (None, {}, {"balance_ranks": True, "max_tokens": 99}, "leave out one of the two"),
        (None, {}, {"balance_ranks": "yes"}, "balance_ranks"),
        (None, {}, {"loss_mean": "tokens"}, "loss_mean must be one of"),
    ],
)
def test_set_ups_that_would_go_wrong_are_refused(tmp_path, collator, arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fb.attach(trainer_of(tmp_path, Recorder(), ROWS, collator, **arguments), **options)


def test_resuming_with_other_data_or_options_is_refused(tmp_path):
    trained(tmp_path, save_strategy="steps", save_steps=3)
    for rows, arguments, message in (
        (ROWS[::-1], {}, "the lengths differ"),
        (ROWS, {"seed": 1}, "seed was 42 and is 1"),
        (ROWS, {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps=1"),
    ):
        trainer = trainer_of(tmp_path, Recorder(), rows, **arguments)
        fb.attach(trainer, strategy="uniform")
        with pytest.raises(ValueError, match=message):
            trainer.train(str(tmp_path / "checkpoint-3"))


def test_masks_survive_a_resume_and_any_number_of_workers(tmp_path):
    def run(checkpoint=None, **arguments):
        model, masker = tiny("ForMaskedLM"), fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=60)
        trainer = trainer_of(
            tmp_path,
            model,
            task_rows("packed"),
            fb.PackingCollator(model=model, capacity=64, masking=masker),
            per_device_train_batch_size=1,
            learning_rate=0.1,
            **arguments,
        )
        fb.attach(trainer)
        trainer.train(checkpoint)
        return weights_of(model)

    unbroken = run(save_strategy="steps", save_steps=3)
    assert not torch.equal(unbroken, weights_of(tiny("ForMaskedLM")))
    assert torch.equal(run(str(tmp_path / "checkpoint-3"), dataloader_num_workers=2), unbroken)


def test_predictions_are_in_dataset_order_though_computed_longest_first(tmp_path):
    rows = [{"input_ids": [i + 1] * n} for i, n in enumerate([1, 3, 2])]
    trainer = trainer_of(tmp_path, Recorder(), None, per_device_eval_batch_size=1)
    stock = trainer.predict(rows).predictions
    fb.attach(trainer, strategy="uniform", loss_mean="rows")
    assert np.array_equal(trainer.predict(rows).predictions, stock)
    assert trainer.model.seen[3:] == [[1], [2], [0]]
    assert np.array_equal(trainer.predict(Stream(rows)).predictions, stock)
    fb.attach(trainer, column="absent", loss_mean="rows")
    trainer.predict(rows)
    assert trainer.model.seen[-3:] == [[0], [1], [2]]


def test_metrics_by_batch_and_several_sets_during_training(tmp_path):
    labels = []

    def metrics(prediction, compute_result):
        labels.extend(prediction.label_ids.tolist())
        return {"rows": len(labels)} if compute_result else {}

    extras = {"compute_metrics": metrics, "eval_dataset": {"a": ROWS[:5], "b": ROWS[5:8]}}
    history = trained(tmp_path, extras=extras, batch_eval_metrics=True, eval_strategy="epoch").state.log_history
    assert labels == [row["labels"] for row in ROWS[:8]] * 2
    assert [entry["eval_b_rows"] for entry in history if "eval_b_loss" in entry] == [8, 16]


def test_seq2seq_generation_is_in_dataset_order(tmp_path):
    model, rows = tiny("ForSeq2SeqLM", "t5", tie_word_embeddings=False), task_rows("seq2seq")
    arguments = {"predict_with_generate": True, "generation_max_length": 6, "learning_rate": 0.1}
    trainer = trainer_of(
        tmp_path, model, rows, fb.Collator(pad_token_id=0, model=model), transformers.Seq2SeqTrainer, **arguments
    )
    stock = trainer.predict(rows)
    fb.attach(trainer, strategy="uniform")
    ours = trainer.predict(rows)
    assert len({tuple(row) for row in stock.predictions}) > 1
    assert np.array_equal(ours.predictions, stock.predictions)
    # Seq2SeqTrainer pads labels with both -100 and the pad id.
    assert [[n for n in row if n > 0] for row in ours.label_ids.tolist()] == [row["labels"] for row in rows]
    assert ours.metrics["test_loss"] == pytest.approx(model(**trainer.data_collator(rows)).loss.item(), rel=1e-5)
    trainer.train()
    assert trainer.evaluate(rows)["eval_loss"] < ours.metrics["test_loss"]


@pytest.mark.parametrize(("kind", "packed"), [("Trainer", True), ("SFTTrainer", True), ("SFTTrainer", False)])
def test_a_causal_model_learns(tmp_path, tokenizer_of, kind, packed):
    if kind == "SFTTrainer" and not VERSION_5:
        pytest.skip("TRL needs transformers 5")
    tokenizer = tokenizer_of("small gpt2")
    texts = samples.paragraphs()[:48]
    model = tiny("ForCausalLM", "llama", vocab_size=len(tokenizer), initializer_range=0.02)
    collator = fb.PackingCollator(tokenizer, model=model, capacity=128) if packed else None
    arguments = {"num_train_epochs": 1, "learning_rate": 0.02, "per_device_train_batch_size": 2, "optim": "adamw_torch"}
    if kind == "Trainer":
        rows = fb.Table(dict(tokenizer(texts, truncation=True, max_length=150))).split(64)
        trainer = trainer_of(tmp_path, model, rows, collator, **arguments)
    else:
        import trl

        settings = trl.SFTConfig(
            tmp_path, use_cpu=True, bf16=False, max_length=64, report_to=[], save_strategy="no", **arguments
        )
        trainer = trl.SFTTrainer(
            model, settings, collator, datasets.Dataset.from_dict({"text": texts}), processing_class=tokenizer
        )
    fb.attach(trainer)
    before = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    widths = {batch["input_ids"].shape[1] for batch in trainer.get_train_dataloader()}
    assert (widths == {128}) == packed
    trainer.train()
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] < before - 0.3


def test_a_model_learns_a_mixture_of_languages_within_a_token_budget(tmp_path):
    generator, sources = np.random.default_rng(0), {}
    for language, size in enumerate([56, 6940, 800, 373, 450, 1051]):  # Each shares half its letters with the next.
        rows = [20 * language + generator.integers(1, 41, length) for length in generator.integers(10, 100, size)]
        columns = {"input_ids": rows, "labels": [language] * size, "text": ["not for the model"] * size}
        sources[str(language)] = datasets.Dataset.from_dict(columns)
    model = tiny("ForSequenceClassification", vocab_size=256, num_labels=6, initializer_range=0.05)
    trainer = trainer_of(
        tmp_path,
        model,
        fb.Mixture(sources, 6000, alpha=0.3),
        num_train_epochs=1,
        optim="adamw_torch",
        learning_rate=0.005,
        lr_scheduler_type="linear",
        per_device_eval_batch_size=50,
    )
    fb.attach(trainer, max_tokens=1500)
    with inputs_of(model, lambda _, batch: batch["input_ids"].shape) as sizes:
        trainer.train()
    assert sum(rows for rows, _ in sizes) == 6000
    assert max(rows * width for rows, width in sizes) <= 1500
    result = trainer.predict(fb.Mixture(sources, 200, alpha=0.3, seed=1))
    assert np.mean(result.predictions.argmax(-1) == result.label_ids) > 0.6


def test_evaluation_with_rows_that_are_tuples_or_are_flattened(tmp_path):
    def collate(rows):
        return fb.Collator(pad_token_id=0)([{"input_ids": ids, "labels": label} for ids, label in rows])

    tuples = [(torch.tensor(row["input_ids"]), torch.tensor(row["labels"])) for row in ROWS]
    causal = tiny("ForCausalLM", "llama", use_cache=False)
    for model, collator, rows in (
        (Recorder(), collate, tuples),
        (causal, transformers.DataCollatorWithFlattening(), task_rows("packed")),
    ):
        trainer = trainer_of(tmp_path, model, None, collator, remove_unused_columns=False)
        stock = trainer.predict(rows)
        fb.attach(trainer, strategy="uniform")
        assert np.array_equal(trainer.predict(rows).label_ids, stock.label_ids)


def test_the_special_tokens_mask_reaches_a_masking_collator(tmp_path):
    masker = fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=60, mlm_probability=1)
    trainer = trainer_of(tmp_path, tiny("ForMaskedLM"), [{"input_ids": [5, 6], "special_tokens_mask": [1, 0]}], masker)
    fb.attach(trainer, strategy="uniform")
    assert next(iter(trainer.get_train_dataloader()))["labels"].tolist() == [[-100, 6]]
