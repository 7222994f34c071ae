"""An epoch of a real tokenizer's rows, with their masks, type ids and labels or without."""

import datasets
import numpy as np
import pytest
import sets
import torch
import transformers
from torch.utils.data import DataLoader

import fastbatch as fb

# name: (file, its text columns, its label)
SETS = {
    "QNLI": ("pairs/qnli_dev.tsv", ["question", "sentence"], "label"),
    "Banking77": ("single/banking77_train.csv", ["text"], "category"),
    "IMDb": ("single/imdb_train.tsv", ["Text"], "Sentiment"),
}


@pytest.mark.parametrize("only_ids", [False, True])
@pytest.mark.parametrize("name", SETS)
def test_an_epoch(raced, name, only_ids):
    path, texts, label = SETS[name]
    rows, tokenizer = sets.read_rows(path), transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    tokenized = tokenizer(*([row[column] for row in rows] for column in texts), truncation=True)
    labels = np.unique([row[label] for row in rows], return_inverse=True)[1]
    dataset = datasets.Dataset.from_dict({**tokenized, "label": labels})
    dataset = dataset.select_columns("input_ids") if only_ids else dataset
    ours = fb.Loader(fb.Table(dataset), fb.Collator(tokenizer), 64, strategy="random")
    plan = [batch.tolist() for batch in ours.plan(0)]
    stock = DataLoader(dataset, batch_sampler=plan, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    for batch, expected in zip(ours, stock, strict=True):
        torch.testing.assert_close(dict(batch), dict(expected))

    def epoch(loader):
        """Ours plans the epoch too."""
        for _ in loader:
            pass

    contenders = {"fastbatch": ours, "DataLoader + Dataset + DataCollatorWithPadding": stock}
    raced(
        f"Loader: {name}{', only ids' * only_ids}",
        {who: lambda _, own=own: lambda: epoch(own) for who, own in contenders.items()},
        15,
    )
