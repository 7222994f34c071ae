"""From rows to tensors. Every contender's batches are checked against the stock collator's, and a time is for one."""

from collections import deque
from functools import cache, partial

import numpy as np
import pytest
import torch
import transformers
from micro.rows import dataset_like, tokenizer
from results import OURS
from torch.utils.data import DataLoader

import fastbatch as fb

BATCH_SIZES = {"Banking77": 64, "QNLI": 64, "IMDb": 32}
BATCHES = 32


@cache
def batches_of(name):
    """A dataset, the row numbers of its random batches, and their rows."""
    dataset = dataset_like(name, BATCHES * BATCH_SIZES[name])
    numbers, rows = [*fb.BatchSampler(fb.lengths_of(dataset), BATCH_SIZES[name], strategy="random")], dataset.to_list()
    return dataset, numbers, [[rows[number] for number in batch] for batch in numbers]


def without(batches, *names):
    return [[{name: row[name] for name in row if name not in names} for row in rows] for rows in batches]


def assert_padded_as_stock(found, batches):
    for batch, rows in zip(found, batches, strict=True):
        torch.testing.assert_close(dict(batch), dict(transformers.DataCollatorWithPadding(tokenizer())(rows)))


def numpy_loop(rows):
    width, batch = max(len(row["input_ids"]) for row in rows), {}
    for name in ("input_ids", "token_type_ids", "attention_mask"):
        batch[name] = np.zeros((len(rows), width), np.int64)
        for line, row in zip(batch[name], rows, strict=True):
            line[: len(row[name])] = row[name]
    labels = torch.tensor([row["label"] for row in rows])
    return {name: torch.from_numpy(array) for name, array in batch.items()} | {"labels": labels}


PADDERS = {
    OURS: fb.Collator,
    "DataCollatorWithPadding": transformers.DataCollatorWithPadding,
    "a NumPy loop": lambda _: numpy_loop,
}


@pytest.mark.parametrize("contender", PADDERS)
@pytest.mark.parametrize("name", BATCH_SIZES)
def test_pad_from_lists(timed, name, contender):
    collate, batches = PADDERS[contender](tokenizer()), batches_of(name)[2]
    assert_padded_as_stock(map(collate, batches), batches)
    timed(f"pad from lists: {name}", contender, collate, batches, rounds=21)


@pytest.mark.parametrize("contender", [OURS, "floor"])
@pytest.mark.parametrize("name", BATCH_SIZES)
def test_pad_from_a_table(timed, name, contender):
    """The floor only makes tensors of the batch's shapes, and writes one value all over them."""
    (dataset, numbers, batches), collator = batches_of(name), fb.Collator(tokenizer())
    table, group = fb.Table(dataset), f"pad from a Table: {name}"

    def padded(rows):
        return collator(table.__getitems__(rows))

    def filled(shapes):
        return [torch.from_numpy(np.full(shape, 0, np.int64)) for shape in shapes]

    assert_padded_as_stock(map(padded, numbers), batches)
    shapes = [[tuple(tensor.shape) for tensor in padded(rows).values()] for rows in numbers]
    timed(group, contender, *((padded, numbers) if contender == OURS else (filled, shapes)), rounds=1001)


@pytest.mark.parametrize("contender", [OURS, "DataLoader with DataCollatorWithPadding"])
def test_an_epoch(timed, contender):
    """Both begin with the dataset. Ours plans the epoch too, and the peer is given that plan."""
    dataset, numbers, batches = batches_of("QNLI")
    ours = partial(fb.Loader, dataset, fb.Collator(tokenizer()), BATCH_SIZES["QNLI"], strategy="random")
    collator = transformers.DataCollatorWithPadding(tokenizer())
    loader = ours if contender == OURS else partial(DataLoader, dataset, batch_sampler=numbers, collate_fn=collator)
    assert_padded_as_stock(loader(), batches)
    timed("load an epoch of 2,048 rows: QNLI", contender, lambda make: deque(make(), 0), [loader], rounds=21)


MASKERS = {OURS: fb.MaskedLMCollator, "DataCollatorForLanguageModeling": transformers.DataCollatorForLanguageModeling}


@pytest.mark.parametrize("contender", MASKERS)
def test_mask(timed, contender):
    """The masks are random, so the batches must agree once they are undone, and in how much they hide."""
    collate, batches = MASKERS[contender](tokenizer()), without(batches_of("QNLI")[2], "label")
    found = [*map(collate, batches)]
    hidden = [batch.pop("labels") for batch in found]
    shown = torch.cat([batch["input_ids"][labels != -100] for batch, labels in zip(found, hidden, strict=True)])
    assert (shown == tokenizer().mask_token_id).float().mean() == pytest.approx(0.8, abs=0.02)
    for batch, labels in zip(found, hidden, strict=True):
        batch["input_ids"] = torch.where(labels == -100, batch["input_ids"], labels)
    assert_padded_as_stock(found, batches)
    words = sum(len(row["input_ids"]) - 2 for rows in batches for row in rows)
    assert sum((labels != -100).sum() for labels in hidden) / words == pytest.approx(0.15, abs=0.01)
    timed("mask from lists: QNLI", contender, collate, batches, rounds=21)


@pytest.mark.parametrize("contender", [OURS, "DataCollatorWithFlattening"])
def test_flatten(timed, contender):
    stock = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    collate = fb.PackingCollator() if contender == OURS else stock
    batches = without(batches_of("IMDb")[2], "label", "token_type_ids")
    for rows in batches:
        found, expected = collate(rows), stock(rows)
        torch.testing.assert_close({name: found[name] for name in expected}, expected)
    timed("flatten from lists: IMDb", contender, collate, batches, rounds=21)


@pytest.mark.parametrize("contender", [OURS, "a plain copy"])
def test_join_images(timed, contender):
    generator, collator = np.random.default_rng(0), fb.Collator(pad_token_id=0)
    images = [generator.random((count, 3, 336, 336), np.float32) for count in generator.integers(1, 3, 8)]
    rows = [{"input_ids": [9] * 576 * len(pixels) + [5] * 40, "pixel_values": pixels} for pixels in images]
    finished = [tensor.numpy() for tensor in collator(rows).values()]
    assert np.array_equal(collator(rows)["pixel_values"], np.concatenate(images))
    work = collator if contender == OURS else lambda _: [array.copy() for array in finished]
    timed("join 8 rows of LLaVA's images", contender, work, [rows], rounds=201)
