"""How `attach` finds each row's size: from a column, from raw text, or through the collator."""

import random

import datasets
import numpy as np
import pytest
import torch
from paddings import logged_padding, padding_in, places_in
from row_kinds import MODELS, drawn_row
from toys import Recorder, Stream, named_rows
from trainer_runs import trainer_of

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")


@pytest.mark.parametrize("column", ["length", "seconds", lambda row: row["seconds"], ("length", "seconds")])
def test_numbers_and_functions_say_how_long_rows_are(tmp_path, attached, column):
    rows = [row | {"length": (n := len(row["input_ids"])), "seconds": n / 7} for row in named_rows(64, longest=300)]
    batches, line = attached(trainer_of(tmp_path, Recorder(), rows), column=column)
    assert logged_padding(line) == padding_in(batches)
    assert logged_padding(line) < 12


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
    fb.attach(good, strategy="uniform")
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    with pytest.raises(ValueError, match=r"row 2 could not be measured .* column="):
        fb.attach(trainer(9, 9, 0), strategy="uniform")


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


def test_a_streams_budget_sees_through_a_wrapper_and_counts_raw_text_in_tokens(tmp_path, attached, tokenizer_of):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = MODELS["seq2seq"]()

        def forward(self, input_ids, attention_mask, labels):
            return self.inner(input_ids, attention_mask, labels=labels)

    generator, tokenizer = np.random.default_rng(0), tokenizer_of("bert")
    rows = Stream([drawn_row("seq2seq", generator) for _ in range(99)])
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
    for options in ({"strategy": "uniform"}, {"column": lambda row: row["length"]}):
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
        fb.attach(trainer_of(tmp_path, Recorder(), tuple(texts_of()), lambda rows: rows[0]["text"]), strategy="uniform")


def test_a_list_that_is_shuffled_between_runs_is_measured_again(tmp_path):
    def tokens_of_batches():
        return [batch["input_ids"].numel() for batch in trainer.get_train_dataloader()]

    trainer = trainer_of(tmp_path, Recorder(), None)
    trainer.train_dataset = rows = named_rows(64, longest=300)
    fb.attach(trainer, max_tokens=600)
    before = tokens_of_batches()
    random.Random(0).shuffle(rows)
    assert sorted(tokens_of_batches()) == sorted(before) and max(before) <= 600
