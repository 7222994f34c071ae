"""Each round collates the same random batches; times are for one batch."""

import datasets
import numpy as np
import pytest
import sets
import torch
import transformers
from torch.utils.data import DataLoader

import fastbatch as fb

BATCHES = 40
pytestmark = pytest.mark.usefixtures("in_turns")


class Shape:
    def __init__(self, name):
        generator = np.random.default_rng(0)
        self.name, lengths = name, sets.token_lengths(name)
        self.rows = [{"input_ids": generator.integers(1000, 30_000, n).tolist()} for n in lengths]
        self.dataset = datasets.Dataset.from_list(self.rows)
        self.indices = list(fb.BatchSampler(lengths, sets.TEXT_SETS[name][1], strategy="random"))[:BATCHES]
        self.batches = [[self.rows[i] for i in indices] for indices in self.indices]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
        self.expected = numpy_loop(self.batches[-1])


@pytest.fixture(scope="module", params=["QNLI", "IMDb"])
def shape(request):
    return Shape(request.param)


def numpy_loop(rows):
    width = max(len(row["input_ids"]) for row in rows)
    ids, mask = np.zeros((len(rows), width), np.int64), np.zeros((len(rows), width), np.int64)
    for i, row in enumerate(rows):
        ids[i, : len(row["input_ids"])] = row["input_ids"]
        mask[i, : len(row["input_ids"])] = 1
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}


def last_of(collate, batches):
    def work():
        for rows in batches:
            batch = collate(rows)
        return batch

    return work


def rounds_for(contender):
    return 3 if "Data" in contender else 400


@pytest.mark.parametrize("contender", ["fastbatch", "DataCollatorWithPadding", "NumPy loop"])
def test_pad_from_lists(timed, shape, contender):
    makers = {"fastbatch": fb.Collator, "DataCollatorWithPadding": transformers.DataCollatorWithPadding}
    work = last_of(makers[contender](shape.tokenizer) if contender in makers else numpy_loop, shape.batches)
    batch = timed(f"pad from lists: {shape.name}", contender, work, rounds_for(contender), BATCHES)
    torch.testing.assert_close(dict(batch), shape.expected)


@pytest.mark.parametrize("contender", ["fastbatch", "floor"])
def test_pad_from_a_table(timed, shape, contender):
    table, collator = fb.Table(shape.dataset), fb.Collator(shape.tokenizer)
    race = f"pad from a Table: {shape.name}"
    if contender == "fastbatch":
        batch = timed(
            race, contender, last_of(lambda rows: collator(table.__getitems__(rows)), shape.indices), 2000, BATCHES
        )
        torch.testing.assert_close(dict(batch), shape.expected)
        return

    def floor(size):
        return torch.from_numpy(np.full(size, 0, np.int64)), torch.from_numpy(np.full(size, 0, np.int64))

    sizes = [tuple(collator(rows)["input_ids"].shape) for rows in shape.batches]
    assert timed(race, contender, last_of(floor, sizes), 2000, BATCHES)[0].shape == shape.expected["input_ids"].shape


@pytest.mark.parametrize("contender", ["fastbatch", "Dataset + DataCollatorWithPadding"])
def test_dataloader(timed, shape, contender):
    ours = contender == "fastbatch"
    collator = (fb.Collator if ours else transformers.DataCollatorWithPadding)(shape.tokenizer)
    loader = DataLoader(
        fb.Table(shape.dataset) if ours else shape.dataset, batch_sampler=shape.indices, collate_fn=collator
    )
    batch = timed(f"DataLoader: {shape.name}", contender, last_of(lambda b: b, loader), rounds_for(contender), BATCHES)
    torch.testing.assert_close(dict(batch), shape.expected)


@pytest.mark.parametrize("contender", ["fastbatch", "DataCollatorForLanguageModeling"])
def test_mask_from_lists(timed, shape, contender):
    collator = (fb.MaskedLMCollator if contender == "fastbatch" else transformers.DataCollatorForLanguageModeling)(
        shape.tokenizer
    )
    batch = timed(
        f"mask from lists: {shape.name}", contender, last_of(collator, shape.batches), rounds_for(contender), BATCHES
    )
    chosen = batch["labels"] != -100
    assert torch.equal(torch.where(chosen, batch["labels"], batch["input_ids"]), shape.expected["input_ids"])
    assert chosen.sum() / shape.expected["attention_mask"].sum() == pytest.approx(0.15, abs=0.03)


@pytest.mark.parametrize("contender", ["fastbatch", "DataCollatorWithFlattening"])
def test_flatten_from_lists(timed, shape, contender):
    stock = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    work = last_of(fb.PackingCollator() if contender == "fastbatch" else stock, shape.batches)
    batch = timed(f"flatten from lists: {shape.name}", contender, work, rounds_for(contender), BATCHES)
    torch.testing.assert_close({k: v for k, v in batch.items() if k != "use_cache"}, stock(shape.batches[-1]))


@pytest.mark.parametrize("contender", ["fastbatch", "plain copy"])
@pytest.mark.parametrize("kind", ["COCO images", "LibriSpeech waveforms"])
def test_pad_arrays(timed, kind, contender):
    """The copy is of the finished batch: the padded float32 values and their int64 mask."""
    generator = np.random.default_rng(0)
    if kind == "COCO images":
        name, shapes = (
            "pixel_values",
            [(3, int(r["height"]), int(r["width"])) for r in sets.read_rows("images/coco2014_trainvalno5k_shapes.csv")],
        )
    else:
        name, shapes = (
            "input_values",
            [(int(r["length"]),) for r in sets.read_rows("lengths/librispeech_train-clean-100.csv")],
        )
    rows = [{name: generator.random(shapes[i], np.float32)} for i in generator.choice(len(shapes), 16)]
    collator = fb.Collator()
    finished = {key: value.numpy() for key, value in collator(rows).items()}
    work = (lambda: collator(rows)) if contender == "fastbatch" else lambda: {k: v.copy() for k, v in finished.items()}
    for row, padded in zip(rows, np.asarray(timed(f"pad arrays: {kind}", contender, work, 15)[name]), strict=True):
        assert np.array_equal(
            padded, np.pad(row[name], [(0, a - b) for a, b in zip(padded.shape, row[name].shape, strict=True)])
        )
