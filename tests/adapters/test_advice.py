"""Each message names one step, and following it gives the saving that it promised."""

import re
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from observed_runs import observe_training, small_trainer
from same_runs import run_of, skewed_rows
from toys import Recorder, named_rows
from trainer_runs import VERSION_5, tiny, trainer_of
from unpadded_runs import inputs_of, logged_lines, smoothed, tokens_trained

import fastbatch as fb

pytestmark = pytest.mark.slow
needs_a_line = pytest.mark.skipif(not VERSION_5, reason="rows share prefixes under transformers 5")
CHATS = [{"input_ids": (ids := [5] * 30 + [6 + i] * (2 + i % 7)), "labels": [-100] * 30 + ids[30:]} for i in range(16)]
WIDE = {"pad_token_id": 0, "padding": "max_length", "max_length": 128}


def told(trainer, **options):
    """Gives the tokens that an attached run computes, and all that it logs and warns of."""
    *_, tokens, lines, warned = run_of(trainer, options=options)
    return tokens, "\n".join([*warned, *lines])


def promised(text, before=" would save"):
    return pytest.approx(int(re.findall(rf"{re.escape(before)} (\d+)%", text)[-1]) / 100, abs=0.02)


def padded_tokens(trainer, **options):
    _, batches, _, _, lines, warned = run_of(trainer, options=options)
    return sum(np.size(ids) for (ids,) in batches), "\n".join([*warned, *lines])


def test_a_token_budget_unpads_and_shares_as_after_unpad(tmp_path):
    def run(prepare):
        def make():
            return small_trainer(tmp_path, "causal", prepare(tiny("ForCausalLM", "llama", vocab_size=500)), CHATS)

        return observe_training(make, measures_memory=True, max_tokens=320)

    (stock, budget), (_, after_unpad) = run(lambda model: model), run(fb.unpad)
    assert budget.trained <= after_unpad.trained and budget.peak_bytes <= 1.01 * after_unpad.peak_bytes
    assert torch.allclose(budget.value, after_unpad.value, atol=1e-6)
    assert budget.peak_bytes < stock.peak_bytes
    assert budget.trained < 0.5 * stock.trained or not VERSION_5


def with_lora(lora_dropout=0.0, **changes):
    config = peft.LoraConfig(target_modules=["q_proj"], lora_dropout=lora_dropout)
    return peft.get_peft_model(tiny("ForCausalLM", "llama", **changes), config)


@needs_a_line
@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (with_lora, {"lora_dropout": 0.05}),
        (with_lora, {"attention_dropout": 0.1, "lora_dropout": 0.1}),
        (lambda **rates: tiny("ForCausalLM", "gpt2", **rates), {"resid_pdrop": 0.1, "embd_pdrop": 0.2}),
    ],
)
def test_dropout_that_keeps_rows_from_sharing_is_named_with_the_gain(tmp_path, make, rates):
    def run(**rates):
        with logged_lines() as lines:
            fb.attach(trainer := small_trainer(tmp_path, "causal", make(**rates), CHATS[:8]))
            trainer.train()
        return int(re.search(r"computed (\d+) tokens", lines[-1])[1]), lines

    before, (line, _) = run(**rates)
    advised = {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+\d)", line)}
    assert advised == dict.fromkeys(rates, 0)
    after, lines = run(**advised)
    assert 1 - after / before == promised(line, "fastbatch:") and len(lines) == 1


def test_dropout_is_not_mentioned_where_rows_have_nothing_to_share(tmp_path):
    assert "dropout" not in told(small_trainer(tmp_path, "causal", with_lora(0.05)))[1]


def test_padding_on_the_left_is_told_to_go_to_the_right(tmp_path):
    def run(**side):
        return told(small_trainer(tmp_path, "causal", collator=fb.Collator(pad_token_id=0, **side)))

    before, text = run(padding_side="left")
    assert 'padding_side="right"' in text and "label" not in text and "strategy" not in text
    after, text = run(padding_side="right")
    assert after < 0.6 * before and "padding_side" not in text


def test_labels_on_the_padding_are_not_blamed_on_the_side(tmp_path):
    def run(**options):
        return told(small_trainer(tmp_path, "causal", collator=fb.Collator(pad_token_id=0, **options)))

    def labelled(rows):
        return (batch := fb.Collator(pad_token_id=0)(rows)) | {"labels": batch["input_ids"]}

    before, text = told(small_trainer(tmp_path, "causal", collator=labelled))
    assert "Give padded places the label -100" in text and "padding_side" not in text
    assert run()[0] < 0.6 * before


def answers(width=0):
    rows = [{"input_ids": row["input_ids"], "start_positions": 0, "end_positions": 1} for row in skewed_rows()]
    for row in rows if width else ():
        pads = [0] * (width - len(row["input_ids"]))
        row.update(attention_mask=[1] * len(row["input_ids"]) + pads, input_ids=row["input_ids"] + pads)
    return rows


def answering(folder, rows, collator=None, **arguments):
    arguments |= {"collator": collator, "per_device_train_batch_size": arguments.pop("size", 2)}
    return small_trainer(folder, None, tiny("ForQuestionAnswering"), rows, **arguments)


@pytest.mark.parametrize("options", [{}, {"strategy": "uniform"}, {"strategy": "split"}], ids=str)
def test_rows_that_were_padded_beforehand_are_told_not_to_be(tmp_path, options):
    before, text = padded_tokens(answering(tmp_path, answers(128), transformers.default_data_collator), **options)
    assert (
        "tokenizing with padding=False" in text and "fb.attach" not in text.splitlines()[-1] and "uniform" not in text
    )
    assert 1 - padded_tokens(answering(tmp_path, answers()), **options)[0] / before >= promised(text).expected - 0.1


def test_a_collator_of_one_width_is_told_to_pad_to_the_longest(tmp_path):
    before, text = padded_tokens(answering(tmp_path, answers(), fb.Collator(**WIDE)))
    after, _ = padded_tokens(answering(tmp_path, answers(), fb.Collator(pad_token_id=0, padding="longest")))
    assert 1 - after / before == promised(text, 'padding="longest" in the collator would save')


def test_where_each_batch_has_a_full_row_both_steps_are_named(tmp_path):
    def make(width):
        rows = [row for row in answers(width) if row["input_ids"][119:120] not in ([], [0])][:3] * 2
        return answering(tmp_path, [*rows, *answers(width)[1:4] * 2], size=6)

    before, text = padded_tokens(make(120))
    assert "padding=False" in text
    after, _ = padded_tokens(make(0), strategy="uniform")
    assert 1 - after / before == promised(text, 'and then strategy="uniform" would save')


@pytest.mark.parametrize("options", [{}, {"strategy": "split"}], ids=str)
def test_a_model_of_your_own_is_told_to_group_its_rows_and_is_not_sent_back(tmp_path, options):
    def make():
        return trainer_of(tmp_path, Recorder(), named_rows(96), num_train_epochs=1, per_device_train_batch_size=8)

    before, text = padded_tokens(make(), **options)
    assert 'strategy="split"' not in text and "fb.attach" not in text
    after, last = padded_tokens(make(), strategy="uniform")
    assert 1 - after / before == promised(text, 'strategy="uniform" would save')
    assert "would" not in last and "fb.attach" not in last


def test_batches_without_a_mask_are_not_said_to_have_no_padding(tmp_path):
    class Unmasked(Recorder):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, input_ids != 0, labels)

    def make():
        def collator(rows):
            return {name: x for name, x in fb.Collator(pad_token_id=0)(rows).items() if name != "attention_mask"}

        return trainer_of(tmp_path, Unmasked(), named_rows(48), collator, num_train_epochs=1)

    before, text = padded_tokens(make())
    assert 'no attention_mask to show their padding. strategy="uniform"' in text
    assert padded_tokens(make(), strategy="uniform")[0] < 0.8 * before


def test_where_nothing_would_help_it_says_so(tmp_path):
    equal = [{"input_ids": [5 + i] * 9, "labels": i % 3} for i in range(16)]
    assert told(small_trainer(tmp_path, "classification", rows=equal))[1].endswith("so nothing would help")
    one_batch = answering(tmp_path, answers(), fb.Collator(pad_token_id=0), size=24)
    assert "nothing would help: other batches" in told(one_batch)[1]


def test_unknown_code_is_told_only_to_force_which_saves_the_share_that_it_named(tmp_path):
    def make():
        return small_trainer(tmp_path, "causal", rows=skewed_rows("causal", 8), extras={"compute_loss_func": smoothed})

    before, text = told(make())
    assert "force=True" in text and "strategy" not in text
    assert 1 - told(make(), force=True)[0] / before == promised(text, "keeps its padding,") or not VERSION_5


def test_the_bound_that_is_named_makes_one_pass_of_each_step(tmp_path):
    def make():
        rows = [{"input_ids": (ids := [3 + i] * 12), "labels": ids} for i in range(16)]
        return small_trainer(
            tmp_path, "causal", rows=rows, per_device_train_batch_size=2, gradient_accumulation_steps=4
        )

    text = told(make())[1]
    assert "8 passes for 8 micro-batches" in text and "nothing" not in text
    text = told(make(), pass_tokens=int(re.search(r"pass_tokens=(\d+)", text)[1]))[1]
    assert text.endswith("2 passes for 8 micro-batches")


def test_a_pipeline_is_told_to_unpad_its_model(tokenizer_of):
    model = tiny("ForSequenceClassification", vocab_size=len(tokenizer := tokenizer_of("bert")))
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
    for function in (fb.attach, fb.unpad, fb.compare, fb.savings):
        with pytest.raises(TypeError, match=r"not TextClassificationPipeline. Call fb.unpad\(pipeline.model\)"):
            function(pipeline)
    fb.unpad(pipeline.model)
    pipeline(["a " * 120, *"abcdefg"], batch_size=8)
    assert fb.savings(model).computed < 0.5 * fb.savings(model).padded


def test_other_wrong_calls_are_told_the_right_one(tmp_path):
    trainer = small_trainer(tmp_path, "causal")
    with pytest.raises(TypeError, match=r"not Trainer. Call fb.attach\(trainer\)"):
        fb.unpad(trainer)
    with pytest.raises(TypeError, match=r"not LlamaForCausalLM.*fb.unpad\(model\)"):
        fb.attach(trainer.model)
    with pytest.raises(TypeError, match="no option 'method'") as refusal:
        fb.attach(trainer, method="groups")
    exec(re.search(r"fb.unpad\(.*\)", str(refusal.value))[0], {"fb": fb, "trainer": trainer})
    assert 'unpadded by "groups"' in told(trainer)[1]


def test_lightnings_trainer_is_told_apart():
    lightning = pytest.importorskip("lightning")
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(accelerator="cpu", logger=False)
    with pytest.raises(TypeError, match=r"not Lightning's Trainer. Call fb.unpad\(model\) on the transformers model"):
        fb.attach(trainer)


def test_the_log_counts_the_logits_that_were_skipped(tmp_path):
    rows = [{"input_ids": (ids := [3 + i] * 20), "labels": [-100] * 15 + ids[15:]} for i in range(16)]
    trainer = small_trainer(tmp_path, "causal", rows=rows)
    with inputs_of(trainer.model.lm_head, lambda _, hidden: hidden.shape[:-1].numel()) as places:
        text = told(trainer)[1]
    assert sum(places) < 100 and text.endswith(f"skipped the logits of {320 - sum(places)} places")


@pytest.mark.parametrize("keep_logits", [True, False])
def test_savings_can_be_asked_for_outside_a_trainer(keep_logits):
    model = tiny("ForCausalLM", "llama").train()
    with pytest.raises(ValueError, match=r"fb.unpad\(model\)"):
        fb.savings(model)
    assert fb.savings(fb.unpad(model, keep_logits=keep_logits)).passes == 0  # The check is not counted.
    batch = fb.Collator(pad_token_id=0)(CHATS[:7] if VERSION_5 else skewed_rows("causal", 8))
    padded = batch["input_ids"].numel()
    with tokens_trained(model) as tokens:
        model(**batch)
    with inputs_of(model.lm_head, lambda _, hidden: hidden.shape[:-1].numel()) as places:
        model(**batch)
    saved = fb.savings(model)
    assert (saved.passes, saved.padded, saved.computed) == (2, 2 * padded, 2 * sum(tokens))
    assert saved.skipped_logits == 2 * (padded - sum(places)) and saved.shared == (2 * 180 if VERSION_5 else 0)
    assert str(saved).startswith(f"In 2 passes, the model computed {saved.computed:,} tokens for {2 * padded:,} padded")


def test_savings_say_why_the_padding_was_kept():
    model = fb.unpad(tiny("ForCausalLM", "llama").train())
    with pytest.warns(UserWarning, match="padding_side"):
        model(**fb.Collator(pad_token_id=0, padding_side="left")(skewed_rows("causal", 4)))
    assert str(fb.savings(model)).endswith('reads a padded place. Pad on the right, by padding_side="right"')
