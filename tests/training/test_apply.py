import datasets
import numpy as np
import pytest
import torch
from toys import named_rows
from trainer_runs import task_rows, tiny

import fastbatch as fb

ROWS = named_rows(41)
LENGTHS = fb.lengths_of(ROWS).tolist()
COLLATOR = fb.Collator(pad_token_id=0)


@pytest.mark.parametrize("hold", [list, fb.Table, datasets.Dataset.from_list])
@pytest.mark.parametrize("options", [{}, {"batch_size": 5}, {"batch_size": 99}, {"max_tokens": 20}])
@pytest.mark.parametrize("side", ["right", "left"])
def test_each_row_gets_what_it_gets_alone(hold, options, side):
    model, rows = tiny("", "llama").eval(), [{"input_ids": row["input_ids"]} for row in task_rows("causal", 23)]

    def fn(batch):
        assert not torch.is_grad_enabled()
        states, mask = model(**batch).last_hidden_state, batch["attention_mask"]
        return {"states": states, "both": (states[..., 0], (states * mask[..., None]).sum(1))}

    found = fb.apply(fn, hold(rows), fb.Collator(pad_token_id=0, padding_side=side), **options)
    alone = [model(torch.tensor([row["input_ids"]])).last_hidden_state[0].detach() for row in rows]
    expected = {"states": alone, "both": ([own[:, 0] for own in alone], torch.stack([own.sum(0) for own in alone]))}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_batches_are_sorted_and_within_the_budget():
    shapes = []
    fb.apply(lambda batch: shapes.append(batch["input_ids"].shape) or batch["labels"], ROWS, COLLATOR, max_tokens=60)
    assert [width for _, width in shapes] == sorted((width for _, width in shapes), reverse=True)
    assert max(rows * width for rows, width in shapes) <= 60


def test_a_vector_as_long_as_the_batch_is_wide_is_no_value_for_each_token():
    found = fb.apply(lambda batch: batch["labels"][:, None].expand(-1, max(LENGTHS)), ROWS, COLLATOR, 99)
    assert found.shape == (41, max(LENGTHS))


def test_arrays_stay_arrays_and_a_buffer_may_be_used_again():
    buffer = np.zeros(32)

    def fn(batch):
        buffer[: len(batch["labels"])] = batch["input_ids"][:, 0]
        return buffer[: len(batch["labels"])], batch["input_ids"].numpy()

    names, tokens = fb.apply(fn, ROWS, COLLATOR)
    assert names.tolist() == list(range(1, 42))
    assert [own.tolist() for own in tokens] == [row["input_ids"] for row in ROWS]


def test_generation_from_raw_text(tokenizer_of):
    tokenizer, texts = tokenizer_of("gpt2", "left"), ["one", "a much longer prompt than that", "two words", ""]
    model = tiny("ForCausalLM", "llama", vocab_size=len(tokenizer)).eval()

    def collator(rows):
        return tokenizer(["> " + row for row in rows], padding=True, return_tensors="pt")

    def generate(batch):
        tokens = model.generate(**batch, max_new_tokens=3, do_sample=False, pad_token_id=0)
        return tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :])

    expected = [generate(collator([text]))[0] for text in texts]
    assert fb.apply(generate, texts, collator, 3) == fb.apply(generate, texts, collator, max_tokens=12) == expected
    whole = fb.apply(lambda batch: model.generate(**batch, max_new_tokens=3, pad_token_id=0), texts, collator, 2)
    assert [tokenizer.decode(own[-3:]) for own in whole] == expected


def test_rows_without_lengths_keep_their_order_and_a_packing_collator_pads():
    rows = [{"x": float(i)} for i in range(70)]
    assert fb.apply(lambda batch: batch["x"], rows, COLLATOR).tolist() == list(range(70))
    rows = [{"input_ids": row["input_ids"]} for row in ROWS]
    assert (
        fb.apply(lambda batch: batch["attention_mask"].sum(1), rows, fb.PackingCollator(capacity=64)).tolist()
        == LENGTHS
    )


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda batch: {"loss": torch.ones(())}, r"result\['loss'\] has the shape \(\)"),
        (lambda batch: batch["labels"].repeat(2), r"shape \(64,\) for a batch of 32 rows"),
        (lambda batch: None, "is NoneType"),
        (lambda batch: [1], "a list of 1 for a batch of 32"),
        (lambda batch: batch["labels"] if len(batch["labels"]) == 32 else batch["unused"], "the same form"),
        ("model", "fn must be a function"),
    ],
)
def test_results_that_are_not_by_row_are_refused(fn, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fb.apply(fn, ROWS, COLLATOR)


def test_next_tokens_and_a_decoders_labels_lose_their_own_padding():
    rows = [{"input_ids": [5] * n, "labels": [6] * (9 - n)} for n in range(1, 9)]
    following, labels = fb.apply(lambda batch: (batch["input_ids"][:, 1:], batch["labels"]), rows, COLLATOR, 3)
    assert [own.tolist() for own in following] == [row["input_ids"][1:] for row in rows]
    assert [own.tolist() for own in labels] == [row["labels"] for row in rows]


@pytest.mark.parametrize("trailing", [(), (4,)])
def test_where_all_batches_are_equally_wide_nothing_is_cut_without_being_asked(trailing):
    rows, collator = [{"input_ids": [5] * n} for n in (3, 5, 2)], fb.Collator(pad_token_id=0, pad_to_multiple_of=8)

    def results(**options):
        return fb.apply(lambda batch: torch.ones(*batch["input_ids"].shape, *trailing), rows, collator, **options)

    with pytest.warns(UserWarning, match="per_token=True or False"):
        assert results().shape == results(per_token=False).shape == (3, 8, *trailing)
    assert [*map(len, results(per_token=True))] == [3, 5, 2]


def test_a_vector_that_is_as_wide_as_the_tokens_by_chance_stays_whole():
    rows = [{"input_ids": [5] * n} for n in (3, 5, 2)]
    collator, embed = fb.Collator(pad_token_id=0, padding="max_length", max_length=8), torch.nn.Embedding(9, 8)

    def both(batch):
        return {
            "tokens": embed(batch["input_ids"]),
            "pooled": embed(batch["input_ids"][:, 0]),
            "ids": batch["input_ids"],
        }

    with pytest.warns(UserWarning, match="a list of the keys"):
        unnamed = fb.apply(both, rows, collator, 2, per_token=True)
    for found in (unnamed, fb.apply(both, rows, collator, 2, per_token=["tokens", "ids"])):
        assert found["pooled"].shape == (3, 8)
        assert [*map(len, found["tokens"])] == [*map(len, found["ids"])] == [3, 5, 2]
    scores, _ = fb.apply(lambda batch: (batch["input_ids"].float(),) * 2, rows, collator, per_token=[0])
    assert [*map(len, scores)] == [3, 5, 2]
    fixed = fb.apply(lambda batch: batch["input_ids"] * torch.ones(8), rows, collator, per_token=True)
    assert [*map(len, fixed)] == [3, 5, 2]


@pytest.mark.parametrize("options", [{}, {"padding": True, "return_tensors": "pt"}])
def test_a_tokenizers_output_is_taken_for_its_rows(tokenizer_of, options):
    tokenizer = tokenizer_of("bert")
    encoded = tokenizer(["a b", "c d e f", "g"], **options)
    assert fb.apply(lambda batch: batch["attention_mask"].sum(1), encoded, fb.Collator(tokenizer)).tolist() == [4, 6, 3]
    assert len(fb.Loader(encoded, fb.Collator(tokenizer), 2)) == 2
