"""`apply(by_prefix=True)` puts rows together by their beginnings."""

import random

import pytest
import torch
from families import pair, small

import fastbatch as fb

pytestmark = pytest.mark.usefixtures("no_accelerator")
COLLATOR = fb.Collator(pad_token_id=0)


def queries_with_passages():
    generator = random.Random(0)
    queries = [generator.choices(range(3, 64), k=30) for _ in range(12)]
    rows = [query + generator.choices(range(3, 64), k=generator.randint(1, 20)) for query in queries for _ in range(8)]
    return generator.sample(rows, len(rows))


def as_text(rows):
    return COLLATOR([{"input_ids": [int(word) for word in " ".join(pair).split()]} for pair in rows])


def applied(model, data, collator, **options):
    """The results, and each batch's shape and number of queries."""
    batches = []

    def fn(batch):
        batches.append((batch["input_ids"].shape, len(batch["input_ids"][:, :30].unique(dim=0))))
        return model(**batch)[0] * batch["attention_mask"][..., None]

    return fb.apply(fn, data, collator, **options), batches


@pytest.mark.parametrize(
    "options", [{"batch_size": 8}, {"max_tokens": 400}, {"batch_size": 6, "max_tokens": 270}], ids=str
)
@pytest.mark.parametrize("form", ["ids", "text"])
def test_prefixes_meet_and_results_keep_the_datasets_order(monkeypatch, form, options):
    if "batch_size" not in options:  # Two windows.
        monkeypatch.setattr("fastbatch.training.apply._WINDOW", 3000 if form == "ids" else 8000)
    (stock, ours), rows = pair(small("llama").eval()), queries_with_passages()
    texts = [(" ".join(map(str, row[:30])), " ".join(map(str, row[30:]))) for row in rows]
    given = ([{"input_ids": row} for row in rows], COLLATOR) if form == "ids" else (texts, as_text)
    expected, by_length = applied(stock, *given, **options)
    found, by_prefix = applied(ours, *given, by_prefix=True, **options)
    assert [len(result) for result in found] == [len(row) for row in rows]
    torch.testing.assert_close(found, expected)
    assert sum(count for _, count in by_prefix) < 0.75 * sum(count for _, count in by_length)
    assert max(shape[0] for shape, _ in by_prefix) <= options.get("batch_size", 99)
    assert max(shape.numel() for shape, _ in by_prefix) <= options.get("max_tokens", 999)


def test_by_default_rows_stay_in_order_of_length():
    model, rows = fb.unpad(small("llama").eval()), [{"input_ids": row} for row in queries_with_passages()]
    widths = [shape[1] for shape, _ in applied(model, rows, COLLATOR, batch_size=8)[1]]
    assert widths == sorted(widths, reverse=True)
