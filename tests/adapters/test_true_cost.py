"""Under `attach`, a budget bounds the tensors that the collator emits, and the logged padding is theirs."""

import datasets
import mates
import numpy as np
import pytest
import references
import samples
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from paddings import logged_padding, padding_in, places_in
from references import quick
from row_kinds import MODELS, drawn_row
from toys import Recorder, Stream, named_rows
from trainer_runs import VERSION_5, tiny, trainer_of
from transformers.trainer_pt_utils import LengthGroupedSampler

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")


def test_a_seq2seq_budget_and_figure_cover_the_labels(tmp_path, attached, tokenizer_of):
    tokenizer, rows = tokenizer_of("t5"), samples.prompts_and_answers() * 2
    texts = {"text": [prompt for prompt, _ in rows], "text_target": [answer for _, answer in rows]}
    dataset = datasets.Dataset.from_dict(dict(tokenizer(**texts, truncation=True, max_length=512)))
    model = tiny("ForSeq2SeqLM", "t5")
    for collator in (fb.Collator(tokenizer, model=model), transformers.DataCollatorForSeq2Seq(tokenizer, model)):
        batches, line = attached(trainer_of(tmp_path, model, dataset, collator), max_tokens=2048)
        assert max(places_in(batch, labels=True) for batch in batches) <= 2048
        assert logged_padding(line) == padding_in(batches, labels=True)
        assert logged_padding(line) < 20


@pytest.mark.parametrize("kind", MODELS)
def test_no_batch_passes_its_budget_and_the_logged_padding_is_that_of_the_tensors(tmp_path, attached, kind):
    model, labels = MODELS[kind](), kind == "seq2seq"
    strategies = [{}, {"strategy": "random"}, {"strategy": "sorted"}, {"strategy": "split", "micro_batches": 2}]

    @references.settings(quick, max_examples=25)
    @given(
        st.integers(0, 999),
        st.sampled_from([tuple, fb.Table, datasets.Dataset.from_list]),
        st.sampled_from([None, 8]),
        st.sampled_from(strategies) | st.fixed_dictionaries({"max_tokens": st.integers(120, 900)}),
        st.booleans(),
    )
    def check(seed, hold, multiple, options, drop_last):
        generator = np.random.default_rng(seed)
        rows = hold([drawn_row(kind, generator) for _ in range(generator.integers(5, 90))])
        collator = fb.Collator(pad_token_id=0, pad_to_multiple_of=multiple)
        batches, line = attached(trainer_of(tmp_path, model, rows, collator, dataloader_drop_last=drop_last), **options)
        assert max(places_in(batch, labels) for batch in batches) <= options.get("max_tokens", np.inf)
        assert logged_padding(line) == padding_in(batches, labels)
        assert ("stored with padding" in line) == (kind == "padded beforehand")
        if options == {"strategy": "random"}:
            assert f"padding {logged_padding(line)}% with random batches" in line

    check()


@pytest.mark.parametrize("kind", ["seq2seq", "choices"])
def test_a_streams_budget_covers_every_part(tmp_path, attached, kind):
    generator = np.random.default_rng(0)
    rows = Stream([drawn_row(kind, generator) for _ in range(99)])
    batches, _ = attached(trainer_of(tmp_path, MODELS[kind](), rows, max_steps=1), max_tokens=256)
    assert 200 < max(places_in(batch, kind == "seq2seq") for batch in batches) <= 256
    assert sum(len(batch["input_ids"]) for batch in batches) == 99


def test_a_seq2seq_stream_needs_no_labels_where_the_collator_makes_them(tmp_path, attached):
    rows, collator = Stream([{"input_ids": [5] * n} for n in range(1, 9)]), fb.CausalLMCollator(pad_token_id=0)
    assert len(attached(trainer_of(tmp_path, MODELS["seq2seq"](), rows, collator, max_steps=1))[0]) == 2


def test_a_collator_that_outgrows_the_budget_is_warned_of(tmp_path, attached):
    def doubling(rows):
        """Only in batches larger than those that it is tried on."""
        times = 2 if len(rows) > 2 else 1
        return fb.Collator(pad_token_id=0)([row | {"input_ids": times * row["input_ids"]} for row in rows])

    with pytest.warns(UserWarning) as caught:
        attached(trainer_of(tmp_path, Recorder(), named_rows(30), doubling), max_tokens=60)
    assert sum("more than max_tokens" in str(own.message) for own in caught) == 1


@pytest.mark.skipif(not VERSION_5, reason="TRL needs transformers 5")
@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_a_preference_trainers_rows_are_as_wide_as_the_prompt_with_the_longer_answer(
    tmp_path, attached, tokenizer_of, kind
):
    import trl

    tokenizer, words = tokenizer_of("gpt2"), [(2, 2, 2), (40, 2, 2), (2, 5, 2), (2, 5, 40)]
    rows = [{"prompt": " a" * p, "chosen": " b" * c, "rejected": " c" * r} for p, c, r in words]
    head, changes = ("ForCausalLM", {}) if kind == "DPO" else ("ForSequenceClassification", {"num_labels": 1})
    model, other = (tiny(head, "llama", vocab_size=len(tokenizer), **changes) for _ in range(2))
    settings = getattr(trl, f"{kind}Config")(
        tmp_path, use_cpu=True, bf16=False, report_to=[], save_strategy="no", per_device_train_batch_size=2, max_steps=2
    )
    given = {"args": settings, "train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    trainer = getattr(trl, f"{kind}Trainer")(model, **given, **{"ref_model": other} if kind == "DPO" else {})
    batches, line = attached(trainer)
    assert sorted(batch["input_ids"].shape for batch in batches) == [(4, 8), (4, 43)]
    assert logged_padding(line) == padding_in(batches)
    assert np.isfinite(trainer.train().training_loss)
    assert sorted(batch["input_ids"].shape for batch in attached(trainer, max_tokens=100)[0]) == [
        (2, 43),
        (2, 43),
        (4, 8),
    ]


def test_a_budget_may_be_in_seconds(tmp_path, attached):
    rows = [row | {"seconds": len(row["input_ids"]) / 7} for row in named_rows(64)]
    batches, _ = attached(trainer_of(tmp_path, Recorder(), rows), column="seconds", max_tokens=10)
    assert 60 < max(map(places_in, batches)) <= 70


def test_a_collator_with_a_capacity_takes_no_rounding(tmp_path):
    model = tiny("ForCausalLM", "llama")
    trainer = trainer_of(tmp_path, model, [{"input_ids": [5]}], fb.PackingCollator(model=model, capacity=16))
    with pytest.raises(ValueError, match="Leave out pad_to_multiple_of"):
        fb.attach(trainer, pad_to_multiple_of=8)


@pytest.mark.parametrize("name", samples.TEXT_SETS)
def test_uniform_has_at_most_half_the_padding_of_group_by_length(lengths_in, name):
    lengths, size = lengths_in(name), samples.TEXT_SETS[name][2]
    order = list(LengthGroupedSampler(size, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0)))
    theirs = mates.padding_in(fb.Plan(order, [*range(0, len(order), size), len(order)]), lengths)
    sampler = fb.BatchSampler(lengths, size)
    assert max(mates.padding_in(sampler.plan(epoch), lengths) for epoch in range(10)) <= theirs / 2


def test_the_line_says_when_it_is_not_of_the_collators_batches(tmp_path, attached):
    trainer = trainer_of(
        tmp_path, tiny("ForCausalLM", "llama"), named_rows(30), transformers.DataCollatorWithFlattening()
    )
    trainer.train_dataset = trainer.train_dataset.remove_columns("labels")
    assert "not on the collator's batches" in attached(trainer)[1]
