"""What a row says about its loss and its structure holds, padded and packed alike."""

import pytest
import torch
from trainer_runs import tiny

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
CAUSAL = [
    fb.CausalLMCollator(pad_token_id=0, padding_side="left"),
    fb.PackingCollator(),
    fb.PackingCollator(capacity=5),
]


def labels_of(batch):
    return batch["labels"][batch["input_ids"] > 0].tolist()


def masker():
    return fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=99, mlm_probability=1)


@pytest.mark.parametrize("collator", [*CAUSAL, masker(), fb.PackingCollator(masking=masker())])
@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
@pytest.mark.parametrize("kind", [int, bool, float])
def test_a_prompt_is_not_learnt(collator, name, kind):
    rows = [
        {"input_ids": [5, 6, 7, 8], name: [*map(kind, [0, 0, 1, 1])]},
        {"input_ids": [9, 4], name: [kind(0), kind(1)]},
    ]
    for given in (rows, fb.Table(rows).__getitems__([0, 1])):
        assert [own for own in collator(given)["labels"].flatten().tolist() if own != -100] == [7, 8, 4]
    with pytest.raises(ValueError, match=f"'{name}', row 1 of the batch is not as long"):
        collator([rows[0], rows[1] | {name: [kind(1)]}])


@pytest.mark.parametrize("collator", CAUSAL)
def test_masks_and_ready_labels_all_hold(collator):
    row = {"input_ids": [5, 6, 7, 8, 9], "labels": [5, 6, 7, -100, 3]}
    row |= {"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [0, 1, 0, 1, 1]}
    assert labels_of(collator([row])) == [-100, -100, -100, -100, 3]


def test_masking_keeps_ready_labels_or_says_that_it_does_not():
    rows = [{"input_ids": [5, 6, 7], "labels": [-100, 6, -100]}, {"input_ids": [5, 1, 7], "labels": [-100, 9, -100]}]
    batch = masker()(rows)
    assert batch["labels"].tolist() == [[-100, 6, -100], [-100, 9, -100]]
    assert batch["input_ids"][1].tolist() == [5, 1, 7]
    for other in ({"labels": [0, 2]}, {"label": 1}):
        with pytest.warns(UserWarning, match="masking replaces them"):
            assert masker()([{"input_ids": [5, 6]} | other])["labels"].tolist() == [[5, 6]]


DOCUMENTS = [[5, 6], [7, 8, 9], [10, 11]]
# What the rows [5, 6, 7, 8, 9] and [10, 11] say of them.
BOUNDS = {
    "seq_lengths": ([2, 3], [2]),
    "cu_seqlens": ([0, 2, 5], [0, 2]),
    "position_ids": ([0, 1, 0, 1, 2], [0, 1]),
    "document_ids": ([3, 3, 4, 4, 4], [4, 4]),
    "attention_mask": ([1, 1, 2, 2, 2], [1, 1]),
}


def bounded(name):
    return [{"input_ids": ids, name: own} for ids, own in zip(([5, 6, 7, 8, 9], [10, 11]), BOUNDS[name], strict=True)]


@pytest.mark.parametrize("capacity", [None, 6])
@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("name", BOUNDS)
def test_a_rows_documents_are_kept_apart_when_packed(name, family, capacity):
    model = tiny("ForCausalLM" if family == "llama" else "ForMaskedLM", family).eval()
    batch = fb.PackingCollator(model=model, capacity=capacity)(bounded(name))
    alone = torch.cat([model(torch.tensor([own])).logits[0] for own in DOCUMENTS])
    batch.pop("document_ids", None)
    torch.testing.assert_close(model(**batch).logits[batch["input_ids"] > 0], alone, atol=1e-4, rtol=1e-4)
    assert family == "bert" or labels_of(batch) == [-100, 6, -100, 8, 9, -100, 11]


@pytest.mark.parametrize("name", ["seq_lengths", "cu_seqlens", "position_ids", "document_ids"])
def test_padded_they_would_attend_to_each_other_and_are_refused(name):
    with pytest.raises(ValueError, match=f"'{name}', row 0 .* attend to each other.*PackingCollator"):
        fb.CausalLMCollator(pad_token_id=0, padding_side="left")(bounded(name))
    assert labels_of(fb.CausalLMCollator(pad_token_id=0)(bounded(name)[1:])) == [10, 11]


@pytest.mark.parametrize("capacity", [None, 8])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_documents_stay_apart_where_each_row_needs_its_own_result(family, capacity):
    model = tiny("ForCausalLM" if family == "llama" else "ForMaskedLM", family).eval()
    collator = fb.PackingCollator(model=model, capacity=capacity)
    found = fb.apply(lambda batch: model(**batch).logits, bounded("seq_lengths"), collator, per_token=True)
    alone = [model(torch.tensor([ids])).logits[0] for ids in ([5, 6], [7, 8, 9], [10, 11])]
    torch.testing.assert_close(found, [torch.cat(alone[:2]), alone[2]])


def test_positions_are_kept_unless_the_model_would_misread_them():
    def packed(*positions):
        return fb.PackingCollator(capacity=6)([{"input_ids": [5] * len(own), "position_ids": own} for own in positions])

    assert packed([7, 8], [3, 4, 5])["position_ids"].tolist() == [[7, 8, 3, 4, 5, 0]]
    for positions in (([0, 1], [2, 3]), ([0], [0, 1, 5])):
        with pytest.raises(ValueError, match=r"'position_ids', row 1 of the batch has a gap, or goes on"):
            packed(*positions)


@pytest.mark.parametrize("collator", CAUSAL)
def test_bounds_that_do_not_add_up_are_refused(collator):
    with pytest.raises(ValueError, match="'seq_lengths', row 0 of the batch does not add up"):
        collator([{"input_ids": [5, 6], "seq_lengths": [2, 3]}])


@pytest.mark.parametrize("collator", CAUSAL)
def test_a_mask_that_leaves_a_batch_nothing_to_learn_is_refused(collator):
    empty = {"input_ids": [5, 6], "assistant_masks": [0, 0]}
    with pytest.raises(ValueError, match=r"'assistant_masks', row 0 .* is all 0.*Filter"):
        collator([empty])
    with pytest.raises(ValueError, match="NaN"):  # Nothing predicts a first token.
        collator([empty | {"assistant_masks": [1, 0]}])
    assert labels_of(collator([empty, empty | {"assistant_masks": [0, 1]}])) == [-100, -100, -100, 6]
