import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import transformers

import fastbatch as fb

COLUMNS = {"input_ids": [[5, 6, 7], [8]], "tags": [[1, 2, 3], [4]], "score": [0.5, 2.0], "id": ["a", "b"]}
ROWS = pa.table(COLUMNS).to_pylist()
COLLATORS = {
    "plain": lambda: fb.Collator(pad_token_id=0),
    "causal": lambda: fb.CausalLMCollator(pad_token_id=0),
    "masked": lambda: fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=9),
    "packed": fb.PackingCollator,
}
FORMS = [dict, pa.table, pa.record_batch, pd.DataFrame, datasets.Dataset.from_dict, fb.Table]


def plain(batch):
    return {name: own.tolist() if hasattr(own, "tolist") else own for name, own in batch.items()}


@pytest.mark.parametrize("form", [*FORMS, transformers.BatchEncoding, transformers.BatchFeature])
@pytest.mark.parametrize("kind", COLLATORS)
def test_a_batch_by_column(kind, form):
    assert plain(COLLATORS[kind]()(form(COLUMNS))) == plain(COLLATORS[kind]()(ROWS))


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize("kind", COLLATORS)
def test_bare_rows_are_token_ids(kind, form):
    expected = plain(COLLATORS[kind]()({"input_ids": COLUMNS["input_ids"]}))
    assert plain(COLLATORS[kind]()([*map(form, COLUMNS["input_ids"])])) == expected
    assert COLLATORS["plain"]()(form([[5, 6], [7, 8]]))["input_ids"].tolist() == [[5, 6], [7, 8]]


def test_a_tokenizers_own_outputs(tokenizer_of):
    tokenizer, texts = tokenizer_of("gpt2"), ["one", "two more words"]
    collator = fb.CausalLMCollator(tokenizer)
    expected = plain(collator([dict(tokenizer(text)) for text in texts]))
    assert plain(collator(tokenizer(texts))) == expected
    assert plain(collator([tokenizer(text, return_tensors="pt") for text in texts])) == expected


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([{"input_ids": np.ma.array([5, 6], mask=[0, 1])}], "'input_ids', row 0 of the batch is a masked array"),
        ([{"x": np.ma.ones((2, 2))}], "'x', row 0 of the batch is a masked array"),
        ({"input_ids": np.ma.ones((2, 2), int)}, "masked array"),
        ([{"x": np.ma.masked}], "'x', row 0 of the batch: found"),
        ({"input_ids": [[5]], "label": [0, 1]}, "'label' has 2 rows and column 'input_ids' has 1"),
        ({"input_ids": [5], "label": 0}, "Put a single row in a list"),
        (["some text"], "not a dict of columns"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises(ValueError, match=message):
        fb.Collator(pad_token_id=0)(batch)
