import copy
import itertools

import numpy as np
import pytest
import samples
import torch
from torch.utils.data import DataLoader

import fastbatch as fb

TEXTS = ["Antidisestablishmentarianism is unpronounceable, (hyperparameterization) too", "Tokenization", "a façade"]


def masker(**options):
    return fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=1000, **options)


def test_an_end_token_that_is_also_the_pad_keeps_its_label():
    batch = fb.CausalLMCollator(pad_token_id=2)([{"input_ids": [5, 2]}, {"input_ids": [5, 6, 2]}])
    assert batch["labels"].tolist() == [[5, 2, -100], [5, 6, 2]]


def test_supplied_labels_and_masks_are_respected():
    rows = [{"input_ids": [5, 6, 7, 2], "labels": [-100, 6, 7, 2], "attention_mask": [1, 1, 1, 0]}]
    assert fb.CausalLMCollator(pad_token_id=2)(rows)["labels"].tolist() == [[-100, 6, 7, -100]]
    batch = masker(mlm_probability=1)([rows[0] | {"special_tokens_mask": [1, 0, 0, 0]}])
    assert batch["labels"].tolist() == [[-100, 6, 7, -100]]
    assert "special_tokens_mask" not in batch


def test_masking_rates_on_real_text(tokenizer_of):
    tokenizer = tokenizer_of("bert")
    rows = [dict(tokenizer(text)) for text in samples.paragraphs()]
    plain, batch = fb.Collator(tokenizer)(rows)["input_ids"], fb.MaskedLMCollator(tokenizer)(rows)
    chosen, special = batch["labels"] != -100, torch.isin(plain, torch.tensor(tokenizer.all_special_ids))
    assert not (chosen & special).any()
    assert torch.equal(torch.where(chosen, batch["labels"], batch["input_ids"]), plain)
    assert chosen[~special].float().mean() == pytest.approx(0.15, abs=0.01)
    assert (batch["input_ids"] == tokenizer.mask_token_id)[chosen].float().mean() == pytest.approx(0.8, abs=0.02)
    assert (batch["input_ids"] == plain)[chosen].float().mean() == pytest.approx(0.1, abs=0.02)
    assert torch.equal(
        fb.MaskedLMCollator(tokenizer)(fb.Table(rows).__getitems__(range(len(rows))))["labels"], batch["labels"]
    )


@pytest.mark.parametrize("name", ["bert", "roberta", "xlmr"])
def test_a_words_pieces_are_masked_together(tokenizer_of, name):
    tokenizer = tokenizer_of(name)
    encoded = tokenizer(TEXTS, return_offsets_mapping=True)
    collator = fb.MaskedLMCollator(tokenizer, whole_word_mask=True, mlm_probability=0.5)
    chosen = torch.stack(
        [collator([{"input_ids": ids} for ids in encoded["input_ids"]])["labels"] != -100 for _ in range(40)]
    )
    joined = 0
    for row, (text, spans) in enumerate(zip(TEXTS, encoded["offset_mapping"], strict=True)):
        for i, ((a, b), (c, d)) in enumerate(itertools.pairwise(spans)):
            if text[a:b].strip().isalpha() and text[c:d].strip().isalpha():
                joined += text[a:d].strip().isalpha()
                assert torch.equal(chosen[:, row, i], chosen[:, row, i + 1]) == text[a:d].strip().isalpha()
    assert joined > 5


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_masks_follow_the_seed_and_differ_across_batches_workers_and_epochs(options):
    def masks(seed):
        loader = DataLoader([{"input_ids": [5] * 200}] * 4, collate_fn=masker(seed=seed), **options)
        return [tuple(batch["labels"][0].tolist()) for _ in range(2) for batch in loader]

    assert masks(0) == masks(0)
    assert len({*masks(0), *masks(1)}) == 16


def test_masking_packed_rows_equals_masking_padded_ones():
    rows = [{"input_ids": list(range(5, 5 + n))} for n in (30, 9, 20)]
    padded = masker(mlm_probability=0.6)(rows)
    packed = fb.PackingCollator(masking=masker(mlm_probability=0.6))(rows)
    for name in ("input_ids", "labels"):
        assert torch.equal(packed[name][0], padded[name][padded["attention_mask"] == 1])


def test_bad_masking(tokenizer_of):
    with pytest.raises(ValueError, match="mask token"):
        fb.MaskedLMCollator(tokenizer_of("gpt2"))
    with pytest.raises(ValueError, match="add up to 1"):
        masker(random_replace_prob=0.5)
    with pytest.raises(ValueError, match="column 'input_ids', row 1 of the batch: a token id is outside"):
        masker()([{"input_ids": [5]}, {"input_ids": [1000]}])


def test_packed_layout():
    rows = [
        {"input_ids": [1, 2, 0], "labels": [1, -100, 0], "attention_mask": [1, 1, 0], "id": "a"},
        {"input_ids": [], "labels": [], "attention_mask": [], "id": "b"},
        {"input_ids": [3, 4], "labels": [3, 9], "attention_mask": [1, 1], "id": "c"},
        {"input_ids": [5, 6, 7], "labels": [5, 6, 7], "attention_mask": [1, 1, 1], "id": "d"},
    ]
    for given in (rows, fb.Table(rows).__getitems__(range(4))):
        batch = fb.PackingCollator(pad_token_id=8, capacity=5, return_tensors="np")(given)
        assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 8], [5, 6, 7, 8, 8]]
        assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 0]]
        assert batch["labels"].tolist() == [[-100, -100, -100, 9, -100], [-100, 6, 7, -100, -100]]
        assert (batch["cu_seq_lens_q"].tolist(), batch["max_length_q"], batch["id"]) == (
            [0, 2, 4, 5, 8, 10],
            3,
            list("abcd"),
        )
        assert "attention_mask" not in batch


def test_without_a_model_scalar_labels_stay_one_for_each_row():
    batch = fb.PackingCollator(pad_to_multiple_of=4)(
        [{"input_ids": [1, 2], "label": 7}, {"input_ids": [3], "label": 8}]
    )
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[1, 2, 3, 0]], [7, 8])


@pytest.mark.parametrize("world_size", [1, 7])
def test_the_collator_refills_a_samplers_batch_into_no_more_packs(world_size):
    lengths = np.random.default_rng(0).integers(0, 50, 300)
    table = fb.Table({"input_ids": [[1] * n for n in lengths]})
    collator = fb.PackingCollator(capacity=64)
    batches = [
        collator(table.__getitems__(rows)) for rows in fb.PackingSampler(lengths, 64, 3, world_size=world_size).plan()
    ]
    assert sum(len(batch["input_ids"]) for batch in batches) == len(fb.pack(lengths, 64))
    assert max(len(batch["input_ids"]) for batch in batches) == 3
    assert sum(batch["input_ids"].sum() for batch in batches) == lengths.sum()


def test_a_row_over_the_capacity_is_refused_or_split():
    table, collator = fb.Table({"input_ids": [[1, 2, 3, 4]]}), fb.PackingCollator(capacity=3)
    with pytest.raises(ValueError, match="column 'input_ids', row 0 has 4 tokens"):
        collator(table.__getitems__([0]))
    assert collator(table.split(3).__getitems__([0, 1]))["input_ids"].tolist() == [[1, 2, 3], [4, 0, 0]]


@pytest.mark.parametrize("name", ["bert", "roberta", "xlmr"])
def test_a_sentence_without_spaces_is_not_one_word(tokenizer_of, name):
    collator = fb.MaskedLMCollator(tokenizer_of(name), whole_word_mask=True, mlm_probability=0.5)
    labels = collator([dict(tokenizer_of(name)("中国人民大学的学生在北京生活" * 9))])["labels"]
    assert 0.2 < (labels != -100).float().mean() < 0.8


def test_a_copy_leaves_the_originals_masks_alone():
    collator, rows = masker(), [{"input_ids": [5] * 200}]
    copy.copy(collator)(rows)
    assert torch.equal(collator(rows)["labels"], masker()(rows)["labels"])
