import logging
from collections import Counter

import numpy as np
import pytest
import torch
from toys import Stream, named_rows, names_in

import fastbatch as fb


def numbered(lengths):
    """Every token has a number of its own."""
    ends = np.cumsum(lengths).tolist()
    return [{"input_ids": [*range(end - n + 1, end + 1)], "id": str(end)} for n, end in zip(lengths, ends, strict=True)]


def tokens_in(batches):
    return sorted(token for batch in batches for token in batch["input_ids"].flatten().tolist() if token)


@pytest.mark.parametrize("packs", [1, 4])
def test_dollys_packs_are_full_and_have_every_token_once(lengths_in, packs):
    lengths, collator = lengths_in("Dolly").tolist(), fb.PackingCollator(capacity=512)
    batches = list(fb.BatchStream(numbered(lengths), collator, packs, capacity=512, buffer_size=200, too_long="split"))
    assert tokens_in(batches) == list(range(1, sum(lengths) + 1))
    assert sum(lengths) > 0.97 * sum(batch["input_ids"].numel() for batch in batches)
    assert max(len(batch["input_ids"]) for batch in batches) == packs
    assert Counter(len(batch["input_ids"]) for batch in batches)[packs] >= len(batches) - 3


@pytest.mark.parametrize("seed", range(30))
def test_any_stream_keeps_its_limit_and_its_tokens_and_ranks_end_together(seed):
    generator = np.random.default_rng(seed)
    lengths, ranks = generator.integers(0, 60, generator.integers(30, 300)).tolist(), int(generator.integers(1, 4))
    limit, options = ("capacity", "max_tokens")[seed % 2], {"buffer_size": int(generator.integers(8, 50))}
    collator = (
        fb.PackingCollator(capacity=48) if limit == "capacity" else fb.Collator(pad_token_id=0, pad_to_multiple_of=5)
    )
    options |= {limit: 48, "too_long": "split", "world_size": ranks}
    shares = [list(fb.BatchStream(numbered(lengths), collator, rank=rank, **options)) for rank in range(ranks)]
    assert tokens_in(batch for share in shares for batch in share) == list(range(1, sum(lengths) + 1))
    assert max(batch["input_ids"].numel() for share in shares for batch in share) <= 48
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.filterwarnings("error:fastbatch")
@pytest.mark.parametrize("options", [{}, {"strategy": "unpadded"}, {"capacity": 64}, {"max_tokens": 99}], ids=str)
@pytest.mark.parametrize("rows", [41, 64, 103])
def test_ranks_get_equally_many_batches(rows, options):
    collator, options = fb.Collator(pad_token_id=0), options | {"buffer_size": 32, "world_size": 3}
    shares = [list(fb.BatchStream(Stream(named_rows(rows)), collator, 4, rank=rank, **options)) for rank in range(3)]
    assert len(set(map(len, shares))) == 1
    assert sorted(row for share in shares for batch in share for row in names_in(batch)) == list(range(rows))


def test_ranks_that_cannot_end_together_are_warned_and_lose_nothing():
    with pytest.warns(UserWarning, match="unequally many batches"):
        shares = [list(fb.BatchStream(named_rows(5), list, 1, rank=rank, world_size=2)) for rank in range(2)]
    assert sum(map(len, shares)) == 5


@pytest.mark.parametrize("limit", ["capacity", "max_tokens"])
def test_a_long_row_is_refused_dropped_or_cut_and_counted(limit, caplog):
    rows = [row | {"weight": [*map(float, row["input_ids"])]} for row in numbered([5, 760, 7])]

    def stream(too_long):
        return fb.BatchStream(rows, fb.PackingCollator(), too_long=too_long, **{limit: 512})

    with pytest.raises(ValueError, match=f'row 1 of the stream has 760 tokens.*{limit}=512.*"drop" or "split"'):
        list(stream("error"))
    with caplog.at_level(logging.WARNING):
        assert len(tokens_in(stream("drop"))) == 12
        batches = iter(cutting := stream("split"))
        first = next(batches)
        assert cutting.state_dict()["place"]["cut"] == 1
        batches = [first, *batches]
        assert len(tokens_in(batches)) == 772
    assert all(torch.equal(batch["weight"].long(), batch["input_ids"]) for batch in batches)
    assert all(
        f"1 of this reader's 3 rows were too long, and were {what}" in caplog.text for what in ("dropped", "cut")
    )


def test_unpadded_keeps_the_order_and_needs_no_lengths():
    assert list(fb.BatchStream("abcdefg", "".join, 2, buffer_size=3, strategy="unpadded")) == ["ab", "cd", "ef", "g"]


def test_several_parts_share_the_budget_and_cannot_be_cut():
    rows, options = [{"input_ids": [5] * (n % 9 + 1), "labels": [6] * (n % 31 + 1)} for n in range(99)], {}
    options |= {"column": ("input_ids", "labels"), "collator": fb.Collator(pad_token_id=0)}
    assert (
        max(b["input_ids"].numel() + b["labels"].numel() for b in fb.BatchStream(rows, max_tokens=99, **options)) <= 99
    )
    with pytest.raises(ValueError, match="only a row of one sequence"):
        list(fb.BatchStream(rows, max_tokens=20, too_long="split", **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 9}, "Give both the same"),
        ({"capacity": 8, "max_tokens": 8}, "no max_tokens"),
        ({"batch_size": 1, "too_long": "alone"}, "too_long"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fb.BatchStream([], fb.PackingCollator(capacity=8), **options)
