"""Under `attach`, a budget bounds the tensors that the collator emits, and the logged padding is theirs."""

import random
import re
import warnings

import datasets
import mates
import numpy as np
import pytest
import references
import sets
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from paddings import logged_padding, padding_in, places_in
from references import quick
from toys import Recorder, Stream, named_rows
from trainer_runs import VERSION_5, tiny, trainer_of
from transformers.trainer_pt_utils import LengthGroupedSampler

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")


def test_a_seq2seq_budget_and_figure_cover_the_labels(tmp_path, attached, data, tokenizer_of):
    tokenizer, rows = tokenizer_of("t5"), sets.read_rows("instruct/dolly_dev.jsonl")
    texts = {"text": [row["prompt"] for row in rows], "text_target": [row["output"] for row in rows]}
    dataset = datasets.Dataset.from_dict(dict(tokenizer(**texts, truncation=True, max_length=512)))
    model = tiny("ForSeq2SeqLM", "t5")
    for collator in (fb.Collator(tokenizer, model=model), transformers.DataCollatorForSeq2Seq(tokenizer, model)):
        batches, line = attached(trainer_of(tmp_path, model, dataset, collator), max_tokens=2048)
        assert max(places_in(batch, labels=True) for batch in batches) <= 2048
        assert logged_padding(line) == padding_in(batches, labels=True)
        assert logged_padding(line) < 20


MODELS = {
    "one part": lambda: tiny("ForSequenceClassification"),
    "padded beforehand": lambda: tiny("ForSequenceClassification"),
    "seq2seq": lambda: tiny("ForSeq2SeqLM", "t5"),
    "choices": lambda: tiny("ForMultipleChoice"),
}


def drawn_row(kind, generator):
    ids, more = ([5] * length for length in generator.integers(1, 40, 2))
    if kind == "padded beforehand":
        return {"input_ids": ids + [0] * len(more), "attention_mask": [1] * len(ids) + [0] * len(more), "labels": 0}
    return {"input_ids": [ids, more, [6]] if kind == "choices" else ids, "labels": more if kind == "seq2seq" else 0}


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


def test_rows_that_were_padded_beforehand_are_unpadded_and_the_line_says_so(tmp_path, attached, no_accelerator):
    rows = [{"input_ids": [5] * n + [0] * (512 - n), "attention_mask": [1] * n + [0] * (512 - n)} for n in range(8, 24)]
    model = tiny("ForSequenceClassification", max_position_embeddings=512)
    trainer = trainer_of(tmp_path, model, [row | {"labels": 0} for row in rows], num_train_epochs=1)
    line, tokens = attached(trainer, strategy="unpadded")[1], []
    layer = model.bert.encoder.layer[0].intermediate
    layer.register_forward_pre_hook(lambda own, args: tokens.append(args[0].shape[:-1].numel() * own.training))
    trainer.train()
    saved = re.search(r"saves ([\d.]+)% of the input tokens, with the padding that rows are stored with", line)[1]
    assert float(saved) == pytest.approx(100 * (1 - sum(tokens[-4:]) / (16 * 512)), abs=0.051)
    assert float(saved) > 95


@pytest.mark.parametrize("column", ["length", "seconds", lambda row: row["seconds"], ("length", "seconds")])
def test_numbers_and_functions_say_how_long_rows_are(tmp_path, attached, column):
    rows = [row | {"length": (n := len(row["input_ids"])), "seconds": n / 7} for row in named_rows(64, longest=300)]
    batches, line = attached(trainer_of(tmp_path, Recorder(), rows), column=column)
    assert logged_padding(line) == padding_in(batches)
    assert logged_padding(line) < 12


def test_a_budget_may_be_in_seconds(tmp_path, attached):
    rows = [row | {"seconds": len(row["input_ids"]) / 7} for row in named_rows(64)]
    batches, _ = attached(trainer_of(tmp_path, Recorder(), rows), column="seconds", max_tokens=10)
    assert 60 < max(map(places_in, batches)) <= 70


@pytest.mark.parametrize("options", [{}, {"column": "text"}])
@pytest.mark.parametrize("tokenizes", ["collator", "model"])
def test_raw_text_is_measured_in_tokens(tmp_path, attached, tokenizer_of, tokenizes, options):
    tokenizer, generator = tokenizer_of("bert"), random.Random(0)
    rows = [{"text": generator.choice(["a ", "government "]) * generator.randint(1, 60)} for _ in range(80)]

    def handing_on(rows):
        return {"text": [row["text"] for row in rows]}

    def tokenizing(batch):
        return tokenizer(batch["text"], padding=True, return_tensors="pt")

    collator = handing_on if tokenizes == "model" else lambda rows: tokenizing(handing_on(rows))
    extras = {"processing_class": tokenizer}
    trainer = trainer_of(tmp_path, Recorder(), rows, collator, extras=extras, remove_unused_columns=False)
    with pytest.warns(UserWarning, match="the loss could not be shown"):  # The model takes no such rows.
        batches, line = attached(trainer, max_tokens=256, **options)
    batches = batches if tokenizes == "collator" else [*map(tokenizing, batches)]
    assert 230 < max(map(places_in, batches)) <= 256
    assert logged_padding(line) == padding_in(batches)


def test_measuring_through_a_random_collator_moves_no_random_state_and_names_a_bad_row(tmp_path):
    def cropping(rows):
        return fb.Collator(pad_token_id=0)([{"input_ids": [1] * random.randint(1, row["most"])} for row in rows])

    def trainer(*most):
        return trainer_of(tmp_path, Recorder(), [{"most": n} for n in most], cropping, remove_unused_columns=False)

    good = trainer(9, 9, 9)
    before = random.getstate(), torch.get_rng_state()
    fb.attach(good)
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    with pytest.raises(ValueError, match=r"row 2 could not be measured .* column="):
        fb.attach(trainer(9, 9, 0))


def test_a_collator_with_a_capacity_takes_no_rounding(tmp_path):
    model = tiny("ForCausalLM", "llama")
    trainer = trainer_of(tmp_path, model, [{"input_ids": [5]}], fb.PackingCollator(model=model, capacity=16))
    with pytest.raises(ValueError, match="Leave out pad_to_multiple_of"):
        fb.attach(trainer, pad_to_multiple_of=8)


@pytest.mark.parametrize("name", sets.TEXT_SETS)
def test_uniform_has_at_most_half_the_padding_of_group_by_length(data, name):
    lengths, size = sets.token_lengths(name), sets.TEXT_SETS[name][1]
    order = list(LengthGroupedSampler(size, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0)))
    theirs = mates.padding_in(fb.Plan(order, [*range(0, len(order), size), len(order)]), lengths)
    sampler = fb.BatchSampler(lengths, size)
    assert max(mates.padding_in(sampler.plan(epoch), lengths) for epoch in range(10)) <= theirs / 2


def texts_of(count=80):
    generator = random.Random(0)
    return [{"text": "a " * generator.randint(1, 60)} for _ in range(count)]


@pytest.mark.parametrize("hold", [lambda dataset: dataset, fb.Table], ids=["Dataset", "Table"])
def test_a_transform_that_pads_is_measured_row_by_row(tmp_path, attached, tokenizer_of, hold):
    tokenizer, rows = tokenizer_of("bert"), texts_of()
    dataset = datasets.Dataset.from_list(rows).with_transform(lambda own: dict(tokenizer(own["text"], padding=True)))
    assert fb.lengths_of(hold(dataset)).tolist() == [len(row["text"]) // 2 + 2 for row in rows]
    batches, line = attached(trainer_of(tmp_path, Recorder(), hold(dataset)))
    assert logged_padding(line) == padding_in(batches)
    assert logged_padding(line) < 8


def wrapped(collator, **renamed):
    """A function, of which nothing is known, that renames columns or, with None, leaves them out."""
    return lambda rows: collator(
        [{renamed.get(name, name): own for name, own in row.items() if renamed.get(name, name)} for row in rows]
    )


@pytest.mark.parametrize(
    ("kind", "column", "collator"),
    [
        ("seq2seq", "label", wrapped(fb.Collator(pad_token_id=0), label="labels")),
        ("seq2seq", "target_ids", wrapped(fb.Collator(pad_token_id=0), target_ids="labels")),
        ("one part", "prompt_input_ids", wrapped(fb.Collator(pad_token_id=0), prompt_input_ids=None)),
        ("one part", "labels", wrapped(fb.Collator(pad_token_id=0), labels=None)),
        ("one part", "x", wrapped(fb.Collator(pad_token_id=0, padding="max_length", max_length=48), x=None)),
        ("one part", "x", wrapped(fb.Collator(pad_token_id=0, pad_to_multiple_of=16), x=None)),
    ],
)
def test_a_collator_that_emits_other_parts_than_rows_have_is_measured_through(
    tmp_path, attached, kind, column, collator
):
    generator = np.random.default_rng(0)
    rows = [drawn_row("seq2seq", generator) for _ in range(99)]
    rows = [{"input_ids": row["input_ids"], column: row["labels"]} for row in rows]
    trainer = trainer_of(tmp_path, MODELS[kind](), rows, collator, remove_unused_columns=False)
    batches, line = attached(trainer, max_tokens=256)
    assert 220 < max(places_in(batch, kind == "seq2seq") for batch in batches) <= 256
    assert logged_padding(line) == padding_in(batches, kind == "seq2seq")


def test_the_line_says_when_it_is_not_of_the_collators_batches(tmp_path, attached):
    trainer = trainer_of(
        tmp_path, tiny("ForCausalLM", "llama"), named_rows(30), transformers.DataCollatorWithFlattening()
    )
    trainer.train_dataset = trainer.train_dataset.remove_columns("labels")
    assert "not on the collator's batches" in attached(trainer)[1]


def test_a_streams_budget_sees_through_a_wrapper_and_counts_raw_text_in_tokens(tmp_path, attached, tokenizer_of):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = MODELS["seq2seq"]()

        def forward(self, input_ids, attention_mask, labels):
            return self.inner(input_ids, attention_mask, labels=labels)

    generator, tokenizer = np.random.default_rng(0), tokenizer_of("bert")
    rows = Stream([drawn_row("seq2seq", generator) for _ in range(99)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*could not be shown")
        batches, _ = attached(trainer_of(tmp_path, Wrapper(), rows, max_steps=1), max_tokens=256)
        assert max(places_in(batch, labels=True) for batch in batches) <= 256

    def tokenizing(rows):
        return tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")

    for options in ({}, {"column": "text"}):
        arguments = {"max_steps": 1, "remove_unused_columns": False}
        trainer = trainer_of(tmp_path, MODELS["one part"](), Stream(texts_of()), tokenizing, **arguments)
        assert 220 < max(map(places_in, attached(trainer, max_tokens=256, **options)[0])) <= 256


@pytest.mark.parametrize("hold", [list, Stream])
def test_whole_seconds_are_not_rounded_as_samples_are(tmp_path, attached, hold):
    rows = hold([{"input_values": [0.5] * 7, "seconds": 2.0 + i % 2} for i in range(40)])
    arguments = {"max_steps": 1, "remove_unused_columns": False}
    trainer = trainer_of(tmp_path, MODELS["one part"](), rows, fb.Collator(pad_to_multiple_of=320), **arguments)
    assert len(attached(trainer, column="seconds", max_tokens=30)[0]) == 4


def test_evaluation_collates_raw_rows_once_and_needs_no_lengths(tmp_path):
    given = []

    def collator(rows):
        given.extend(rows)
        return fb.Collator(pad_token_id=0)([{"input_ids": [1] * row["n"]} for row in rows])

    trainer = trainer_of(tmp_path, Recorder(), None, collator, remove_unused_columns=False)
    for options in ({}, {"column": lambda row: row["length"]}):
        fb.attach(trainer, **options)
        given.clear()
        assert len(trainer.predict([{"n": n} for n in range(1, 41)]).predictions) == 40
        assert len(given) <= 42


@pytest.mark.parametrize("hold", [tuple, datasets.Dataset.from_list])
@pytest.mark.parametrize("mask", [lambda n: np.tri(n, dtype=int).tolist(), lambda n: [1] * n if n % 2 else None])
def test_a_mask_that_is_no_flag_for_each_token_says_nothing_of_padding(tmp_path, attached, hold, mask):
    rows = hold([{"input_ids": [5] * n, "attention_mask": mask(n)} for n in range(1, 30)])
    collator = wrapped(fb.Collator(pad_token_id=0), attention_mask=None)
    batches, line = attached(trainer_of(tmp_path, Recorder(), rows, collator))
    assert logged_padding(line) == padding_in(batches)


def test_raw_text_that_the_trainer_removes_is_named(tmp_path):
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        fb.attach(trainer_of(tmp_path, Recorder(), tuple(texts_of()), lambda rows: rows[0]["text"]))
