import math
from collections import Counter

import numpy as np
import pytest

import fastbatch as fb


def named(**sizes):
    return {name: [(name, row) for row in range(size)] for name, size in sizes.items()}


def drawn(mixture):
    counts = Counter(name for name, _ in mixture)
    assert counts == Counter({name: of["drawn"] for name, of in mixture.summary().items()})
    return dict(counts)


@pytest.mark.parametrize("alpha", [0, 0.3, 1])
def test_counts_are_within_one_row_of_the_shares(alpha):
    sizes = {"bn": 56, "en": 6940, "hi": 800, "mr": 373, "ta": 450, "te": 1051}
    texts = {name: [f"line {row}" for row in range(size)] for name, size in sizes.items()}
    counts = drawn(
        fb.Mixture({name: [(name, line) for line in lines] for name, lines in texts.items()}, 10_007, alpha=alpha)
    )
    total = sum(len(lines) ** alpha for lines in texts.values())
    assert all(abs(counts[name] - 10_007 * len(lines) ** alpha / total) < 1 for name, lines in texts.items())
    assert {type(row) for row in fb.Mixture(texts, 100, alpha=alpha).__getitems__(range(100))} == {str}


def test_ways_to_set_the_shares():
    sources = named(a=900, b=100, none=0)
    assert drawn(fb.Mixture(sources, 100)) == {"a": 90, "b": 10}
    assert drawn(fb.Mixture(sources, 100, temperature=2)) == {"a": 75, "b": 25}
    assert drawn(fb.Mixture(sources, 100, alpha=0)) == {"a": 50, "b": 50}
    assert drawn(fb.Mixture(sources, 100, alpha=5000)) == {"a": 100}
    assert drawn(fb.Mixture(sources, 100, max_rows=300)) == {"a": 75, "b": 25}
    assert drawn(fb.Mixture(sources, 100, weights={"a": 1, "b": 4, "none": 9})) == {"a": 20, "b": 80}
    assert drawn(fb.Mixture(sources, 100, weights={"a": 0, "b": 4, "none": 0})) == {"b": 100}
    assert drawn(fb.Mixture(named(a=900, b=10, c=500, none=0), 220, max_epochs=2)) == {"a": 100, "b": 20, "c": 100}
    assert "whole training budget" in str(fb.Mixture(sources, 100).summary())


def test_sources_are_even_and_repeat_no_row_within_a_pass():
    rows = list(fb.Mixture(named(a=50, b=20, c=7), 700, weights={"a": 4, "b": 2, "c": 1}))
    for name, size, share in (("a", 50, 4 / 7), ("b", 20, 2 / 7), ("c", 7, 1 / 7)):
        assert np.abs(np.cumsum([source == name for source, _ in rows]) - share * np.arange(1, 701)).max() <= 1
        own = [row for source, row in rows if source == name]
        passes = [tuple(own[at : at + size]) for at in range(0, len(own) - size + 1, size)]
        assert all(sorted(one) == list(range(size)) for one in passes)
        assert len(set(passes)) == len(passes)


def test_huge_mixtures_hold_no_index():
    mixture = fb.Mixture({"hi": range(60_000_000), "ks": range(-100_000, 0)}, 10**12, alpha=0)
    assert sorted(mixture[i] < 0 for i in (-1, -2)) == [False, True]


@pytest.mark.parametrize("size", [5, 200])
def test_lengths(size):
    mixture = fb.Mixture(
        {
            "a": fb.Table({"input_ids": [[1] * n for n in range(9)]}),
            "b": [{"input_ids": [1] * n} for n in range(20, 40)],
        },
        size,
    )
    assert fb.lengths_of(mixture).tolist() == [len(row["input_ids"]) for row in mixture]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": -1, "b": 1}}, "weight of 'a'"),
        ({"weights": {"a": math.nan, "b": 1}}, "weight of 'a'"),
        ({"weights": {"a": 0, "b": 0}}, "All weights are 0"),
        ({"weights": {"a": 0, "b": 1}}, "is empty"),
        ({"weights": {"a": 1, "b": 1, "c": 1}}, "names 'c'"),
        ({"weights": {"a": 1}}, "'b' has no weight"),
        ({"alpha": 1, "temperature": 1}, "alpha and temperature"),
        ({"max_epochs": 9, "max_rows": 1}, "max_epochs and max_rows"),
        ({"max_epochs": 2}, "allows 6 rows"),
        ({"temperature": 0}, "temperature must be"),
        ({"alpha": -1}, "alpha must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fb.Mixture(named(a=3, b=0), 10, **options)


def token_sources(short=400, long=400):
    return {"short": fb.Table({"input_ids": [[1] * 10] * short}), "long": [{"input_ids": [2] * 100}] * long}


def tokens_drawn(mixture):
    return [sum(row["input_ids"].count(token) for row in mixture) for token in (1, 2)]


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"weights": {"short": 1, "long": 1}}, [2000, 2000]),
        ({"alpha": 0}, [2000, 2000]),
        ({}, [1100, 11_000]),
        ({"temperature": 2}, [1670, 5300]),
    ],
)
def test_shares_of_tokens(options, tokens):
    mixture = fb.Mixture(token_sources(), 220, unit="tokens", **options)
    assert tokens_drawn(mixture) == tokens
    summary = mixture.summary()
    assert [(own["tokens"], own["drawn_tokens"]) for own in summary.values()] == [
        (4000, tokens[0]),
        (40_000, tokens[1]),
    ]
    assert summary["short"]["share"] == pytest.approx(tokens[0] / sum(tokens), abs=0.002)
    assert f"220 rows, of {sum(tokens):,} tokens" in repr(summary)


def test_unimax_by_tokens_keeps_to_its_passes():
    mixture = fb.Mixture(token_sources(short=50), 220, unit="tokens", max_epochs=2)
    assert tokens_drawn(mixture) == [1000, 12_000]


def test_the_tokens_drawn_are_those_of_the_very_rows_and_leave_out_stored_padding():
    rows = [{"input_ids": [1] * n + [0] * (40 - n), "attention_mask": [1] * n + [0] * (40 - n)} for n in range(1, 38)]
    sources = {"empty": [], "padded": fb.Table(rows), "other": [{"input_ids": [2] * n} for n in range(1, 9)]}
    mixture = fb.Mixture(sources, 301, alpha=0, unit="tokens", seed=3)
    assert [own["drawn_tokens"] for own in mixture.summary().values()] == [0, *tokens_drawn(mixture)]
    assert mixture.summary()["padded"]["tokens"] == sum(range(38))


def test_tokens_may_be_measured_in_any_way_and_a_source_without_them_is_named():
    sources = {"a": ["x"] * 50, "b": ["x y z"] * 50}
    mixture = fb.Mixture(sources, 40, alpha=0, unit="tokens", column=lambda text: len(text.split()))
    assert [own["drawn"] for own in mixture.summary().values()] == [30, 10]
    with pytest.raises(ValueError, match=r"source 'a'.*column="):
        fb.Mixture(sources, 40, unit="tokens")
