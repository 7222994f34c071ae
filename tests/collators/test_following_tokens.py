"""What has an entry for each token goes where its token goes."""

import random

import numpy as np
import pyarrow as pa
import pytest
import torch

import fastbatch as fb

# name: a token's entry, from its id
ENTRIES = {
    "weight": lambda token: token / 4,
    "keep": lambda token: token % 2 == 1,
    "tag": lambda token: token + 1,
    "bbox": lambda token: [token, 1, 2, 3],
    "teacher": lambda token: [token / 2, 0.5],
    "deep": lambda token: [[token, 1], [2, 3], [4, 5]],
}


def rows_of(lengths, form=list):
    ids = [[7 * row + i + 1 for i in range(n)] for row, n in enumerate(lengths)]
    return [{"input_ids": own} | {name: form([*map(entry, own)]) for name, entry in ENTRIES.items()} for own in ids]


def assert_follows(batch):
    ids = batch["input_ids"]
    for name, entry in ENTRIES.items():
        assert batch[name].shape[:2] == ids.shape, name
        assert batch[name][ids > 0].tolist() == [*map(entry, ids[ids > 0].tolist())], name
        assert not batch[name][ids == 0].any()


COLLATORS = {
    "rounded": lambda: fb.Collator(pad_token_id=0, pad_to_multiple_of=8),
    "left": lambda: fb.CausalLMCollator(pad_token_id=0, padding_side="left", pad_to_multiple_of=8),
    "fixed": lambda: fb.Collator(pad_token_id=0, padding="max_length", max_length=9),
    "masked": lambda: fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=999, mlm_probability=0),
    "flat": fb.PackingCollator,
    "packed": lambda: fb.PackingCollator(capacity=9),
}


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
@pytest.mark.parametrize("kind", COLLATORS)
def test_in_width_side_and_packing(kind, form):
    collator, generator = COLLATORS[kind](), random.Random(0)
    for lengths in ([3, 2], *(generator.choices(range(1, 7), k=generator.randint(1, 4)) for _ in range(30))):
        assert_follows(collator(rows_of(lengths, form)))


@pytest.mark.parametrize("hold", [fb.Table, lambda rows: fb.Table(pa.Table.from_pylist(rows)), list])
@pytest.mark.parametrize("kind", COLLATORS)
def test_the_dataset_shows_what_a_batch_of_equal_rows_cannot(kind, hold):
    data = hold(rows_of([4, 4, 2, 2, 3, 3]))
    for batch in fb.Loader(data, COLLATORS[kind](), 1, **{} if kind == "packed" else {"strategy": "sorted"}):
        assert_follows(batch)


@pytest.mark.parametrize("kind", COLLATORS)
def test_in_splitting_and_under_a_mask(kind):
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows_of([13, 5])]
    table = fb.Table(rows).split(4)
    assert_follows(COLLATORS[kind]()(table.__getitems__(range(len(table)))))
    rows[1]["attention_mask"][0] = 0
    assert_follows(batch := fb.PackingCollator()(rows))
    assert batch["input_ids"].shape == (1, 17)


def with_vectors(*lengths):
    return [{"input_ids": [5] * n, "embedding": [0.5] * 4, "grid": np.ones((4, 2))} for n in lengths]


@pytest.mark.parametrize("kind", ["rounded", "flat"])
def test_a_vector_as_long_as_its_row_is_treated_alike_in_every_batch_or_asked_about(kind):
    with pytest.raises(ValueError, match=r"per_token=\{'embedding': True\}"):
        COLLATORS[kind]()(with_vectors(4, 4))
    taught, table = COLLATORS[kind](), fb.Table(with_vectors(4, 4, 6))
    taught(with_vectors(4, 3))
    told = type(taught)(pad_token_id=0, pad_to_multiple_of=8, per_token={"embedding": False, "grid": False})
    for batch in (taught(with_vectors(4, 4)), told(with_vectors(4, 4)), COLLATORS[kind]()(table.__getitems__([0, 1]))):
        assert (batch["embedding"].shape, batch["grid"].shape) == ((2, 4), (2, 4, 2))


def test_the_user_may_say_that_it_follows():
    collator = fb.Collator(pad_token_id=0, pad_to_multiple_of=8, per_token={"embedding": True, "grid": True})
    batch = collator(with_vectors(4))
    assert (batch["embedding"].shape, batch["grid"].shape) == ((1, 8), (1, 8, 2))
    with pytest.raises(ValueError, match="per_token must map"):
        fb.Collator(per_token=["embedding"])


@pytest.mark.parametrize("kind", ["rounded", "flat"])
@pytest.mark.parametrize("name", ["weight", "teacher"])
def test_one_bad_row_is_refused_and_does_not_make_a_vector(kind, name):
    rows = rows_of([2, 3, 4, 5])
    rows[2][name].pop()
    with pytest.raises(ValueError, match=f"column '{name}', row 2 of the batch is not as long"):
        COLLATORS[kind]()(rows)


def test_a_decoders_tokens_are_followed_too():
    rows = [{"input_ids": [5] * 9, "labels": [6] * n, "weight": [0.5] * n} for n in (1, 3)]
    batch = fb.Collator(pad_token_id=0, pad_to_multiple_of=4, padding_side="left")(rows)
    assert torch.equal(batch["weight"], (batch["labels"] == 6) / 2)


def test_labels_may_be_floats_or_have_several_axes():
    collator = fb.Collator(pad_token_id=0, pad_to_multiple_of=4)
    assert (
        collator([{"input_ids": [5] * n, "labels": [0.5] * n} for n in (1, 2)])["labels"][0].tolist()
        == [0.5] + [-100] * 3
    )
    collator = fb.Collator(pad_token_id=0, pad_to_multiple_of=4)
    labels = collator([{"input_ids": [5] * n, "labels": [[1, 0, 1]] * n} for n in (1, 2)])["labels"]
    assert labels[0].tolist() == [[1, 0, 1]] + [[-100] * 3] * 3


def test_tokens_may_lie_on_several_axes_or_a_later_one():
    rows = [
        {"input_ids": [5] * n, "pairs": np.ones((n, n)), "layers": np.ones((5, n)), "position_ids": [[*range(n)]] * 3}
        for n in (2, 3)
    ]
    batch = fb.Collator(pad_token_id=0, pad_to_multiple_of=4, padding_side="left")(rows)
    real = batch["attention_mask"].float()
    assert torch.equal(batch["pairs"], real[:, :, None] * real[:, None])
    assert torch.equal(batch["layers"], real[:, None].expand(2, 5, 4))
    assert batch["position_ids"].tolist() == [[[0, 0, 0, 1], [0, 0, 1, 2]]] * 3
    with pytest.raises(ValueError, match="'pairs' has its tokens on another axis"):
        fb.PackingCollator()(rows)


def test_a_tokenizers_columns_may_have_none(tokenizer_of):
    tokenizer, rows = tokenizer_of("bert"), []
    for question, context in (("who", "a cat"), ("which one", "unbelievable")):
        row = tokenizer(question, context, return_offsets_mapping=True)
        spans = [
            span if part == 1 else None for span, part in zip(row["offset_mapping"], row.sequence_ids(), strict=True)
        ]
        rows.append(dict(row, offset_mapping=spans, word_ids=row.word_ids()))
    for given in (rows, fb.Table(rows).__getitems__([0, 1]), pa.Table.from_pylist(rows)):
        batch = fb.Collator(tokenizer, pad_to_multiple_of=8)(given)
        assert batch["offset_mapping"][0].tolist() == [[0, 0]] * 3 + [[0, 1], [2, 5]] + [[0, 0]] * 3
        assert batch["word_ids"][0].tolist() == [-1, 0, -1, 0, 1, -1, -1, -1]


def test_boxes_get_their_tokenizers_padding():
    tokenizer = type("Layout", (), {"pad_token_id": 0, "pad_token_box": [1, 2, 3, 4], "padding_side": "left"})()
    batch = fb.Collator(tokenizer, pad_to_multiple_of=2)([{"input_ids": [5], "bbox": [[9] * 4]}])
    assert batch["bbox"].tolist() == [[[1, 2, 3, 4], [9] * 4]]


def test_a_few_rows_that_match_by_chance_decide_nothing():
    rows = [{"input_ids": [5] * n, "by_word": [0.5] * words} for n, words in [(2, 2), (3, 3), *[(9, 4), (8, 1)] * 4]]
    collator = fb.Collator(pad_token_id=0)
    assert [collator(own)["by_word"].shape for own in (rows[:2], rows[2:4])] == [(2, 3), (2, 4)]
    assert COLLATORS["rounded"]()(fb.Table(rows).__getitems__([0, 1]))["by_word"].shape == (2, 3)


def test_inside_dicts_by_choice_and_from_formats():
    collator = fb.Collator(pad_token_id=0, pad_to_multiple_of=4, padding_side="left")
    batch = collator([{"input_ids": [5] * n, "extra": {"w": [1.0] * n}} for n in (1, 2)])
    assert torch.equal(batch["extra"]["w"], batch["attention_mask"].float())
    batch = collator([{"input_ids": np.full((2, n), 5), "w": np.ones((2, n))} for n in (1, 3)])
    assert torch.equal(batch["w"], batch["attention_mask"].float())
    batch = collator([{"input_ids": [5, 6], "word_ids": torch.tensor([np.nan, 0])}])
    assert batch["word_ids"].tolist() == [[-1, -1, -1, 0]]
    assert_follows(COLLATORS["rounded"]()(pa.Table.from_pylist(rows_of([2, 3])).to_pandas()))


def test_a_spectrogram_may_be_the_label():
    labels = fb.Collator(pad_token_id=0)([{"input_ids": [5], "labels": np.ones((n, 6))} for n in (2, 3)])["labels"]
    assert labels[:, :, 0].tolist() == [[1, 1, -100], [1, 1, 1]]
