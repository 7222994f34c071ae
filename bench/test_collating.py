"""Rows as users have them: from BERT's tokenizer, with masks, type ids and a label.

A round is an epoch, and times are for one batch.
"""

from collections import deque

import numpy as np
import pytest
import sets
import torch
import transformers
from models import tokenized_set
from torch.utils.data import DataLoader

import fastbatch as fb

ROUNDS = 11


class Batches:
    def __init__(self, name):
        self.name, self.tokenizer = name, transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        self.dataset = tokenized_set(name, self.tokenizer)
        self.size, rows = sets.TEXT_SETS[name][1], self.dataset.to_list()
        self.indices = list(fb.BatchSampler(fb.lengths_of(self.dataset), self.size, strategy="random", drop_last=True))
        self.lists = [[rows[i] for i in indices] for indices in self.indices]
        self.stock = transformers.DataCollatorWithPadding(self.tokenizer)

    def without(self, *names):
        return [[{k: v for k, v in row.items() if k not in names} for row in rows] for rows in self.lists]


@pytest.fixture(scope="module", params=["QNLI", "Banking77", "IMDb"])
def batches(request):
    return Batches(request.param)


def numpy_loop(rows):
    width, batch = max(len(row["input_ids"]) for row in rows), {}
    for name in ("input_ids", "token_type_ids", "attention_mask"):
        batch[name] = np.zeros((len(rows), width), np.int64)
        for i, row in enumerate(rows):
            batch[name][i, : len(row[name])] = row[name]
    return {name: torch.from_numpy(own) for name, own in batch.items()} | {
        "labels": torch.tensor([row["label"] for row in rows])
    }


def last_of(collate, inputs):
    return lambda: deque(map(collate, inputs), 1)[0]


def assert_equal(outputs):
    first, *others = outputs.values()
    for other in others:
        torch.testing.assert_close(dict(first), dict(other))


def test_pad_from_lists(raced, batches):
    collators = {"fastbatch": fb.Collator(batches.tokenizer), "DataCollatorWithPadding": batches.stock}
    works = {name: last_of(own, batches.lists) for name, own in (collators | {"NumPy loop": numpy_loop}).items()}
    assert_equal(raced(f"pad from lists: {batches.name}", works, ROUNDS, len(batches.lists)))


def test_pad_from_a_table(raced, batches):
    """The floor makes the four tensors, and writes one value all over them."""
    table, collator = fb.Table(batches.dataset), fb.Collator(batches.tokenizer)
    shapes = [[tuple(own.shape) for own in collator(rows).values()] for rows in batches.lists]
    works = {
        "fastbatch": last_of(lambda rows: collator(table.__getitems__(rows)), batches.indices),
        "floor": last_of(lambda own: [torch.from_numpy(np.full(shape, 0, np.int64)) for shape in own], shapes),
    }
    ours, floor = raced(f"pad from a Table: {batches.name}", works, 201, len(shapes)).values()
    assert_equal({"ours": ours, "stock": batches.stock(batches.lists[-1])})
    assert [own.shape for own in ours.values()] == [own.shape for own in floor]


def test_an_epoch_through_loader(raced, batches):
    """At batch 64. Ours plans the epoch too."""
    ours = fb.Loader(fb.Table(batches.dataset), fb.Collator(batches.tokenizer), 64, strategy="random")
    stock = DataLoader(batches.dataset, batch_sampler=[own.tolist() for own in ours.plan(0)], collate_fn=batches.stock)

    def epoch():
        ours.set_epoch(0)
        return deque(ours, 1)[0]

    works = {"fastbatch": epoch, "DataLoader with DataCollatorWithPadding": lambda: deque(stock, 1)[0]}
    assert_equal(raced(f"an epoch through Loader: {batches.name}", works, 5))


@pytest.mark.parametrize("batches", ["QNLI"], indirect=True)
def test_mask_from_lists(raced, batches):
    kinds = {
        "fastbatch": fb.MaskedLMCollator,
        "DataCollatorForLanguageModeling": transformers.DataCollatorForLanguageModeling,
    }
    rows, expected = batches.without("label"), batches.stock(batches.lists[-1])
    works = {name: last_of(kind(batches.tokenizer), rows) for name, kind in kinds.items()}
    for batch in raced(f"mask from lists: {batches.name}", works, ROUNDS, len(batches.lists)).values():
        chosen = batch["labels"] != -100
        assert torch.equal(torch.where(chosen, batch["labels"], batch["input_ids"]), expected["input_ids"])
        assert chosen.sum() / expected["attention_mask"].sum() == pytest.approx(0.15, abs=0.03)


@pytest.mark.parametrize("batches", ["IMDb"], indirect=True)
def test_flatten_from_lists(raced, batches):
    """With ids and masks, as a decoder's tokenizer gives them."""
    rows, stock = batches.without("label", "token_type_ids"), transformers.DataCollatorWithFlattening
    collators = {"fastbatch": fb.PackingCollator(), stock.__name__: stock(return_flash_attn_kwargs=True)}
    works = {name: last_of(own, rows) for name, own in collators.items()}
    outputs = raced(f"flatten from lists: {batches.name}", works, ROUNDS, len(batches.lists))
    del outputs["fastbatch"]["use_cache"]
    assert_equal(outputs)
