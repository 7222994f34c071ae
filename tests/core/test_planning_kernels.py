import itertools
from collections import Counter

import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from references import quick

from fastbatch._core.packs import Packing, trade_rows
from fastbatch._core.parts import Widths
from fastbatch._core.plans import (
    balance_steps,
    blur_cuts,
    cut_by_budget,
    gather_batches,
    mix,
    sample,
    shuffle_segments,
    sort_rows,
    stream_key,
)

keys = st.integers(0, 2**64 - 1)
any_lengths = st.sampled_from([3, 600, 10**6, 2**31 - 1]).flatmap(
    lambda top: st.lists(st.integers(0, top), max_size=80)
)


def int32(values):
    return np.array(values, np.int32)


def int64(values):
    return np.array(values, np.int64)


def cut(values, offsets):
    return [list(values[a:b]) for a, b in itertools.pairwise(offsets)]


@quick
@given(st.lists(st.integers(0, 20), max_size=6), keys)
def test_shuffle(sizes, key):
    offsets = np.cumsum([0, *sizes])
    segments = cut(range(offsets[-1]), offsets)
    expected = [row for i, rows in enumerate(segments) for row in references.shuffled(rows, references.subkey(key, i))]
    assert shuffle_segments(None, offsets, key).tolist() == expected
    assert shuffle_segments(int32(range(5, 200)), offsets, key).tolist() == [row + 5 for row in expected]


def test_shuffle_is_the_same_past_the_cache_and_on_two_threads():
    size = 2**18 + 1000
    found = shuffle_segments(None, int64([0, size, 2**21, 2**22]), 7)
    assert found[:size].tolist() == references.shuffled(range(size), references.subkey(7, 0))
    assert np.array_equal(np.sort(found), np.arange(2**22))


@pytest.mark.parametrize(
    "order", [lambda key: shuffle_segments(None, int64([0, 4]), key), lambda key: sample(4, 4, key)]
)
def test_every_order_is_equally_likely(order):
    counts = Counter(tuple(order(stream_key(i))) for i in range(12_000))
    assert len(counts) == 24
    assert all(400 < count < 600 for count in counts.values())


@quick
@given(st.integers(1, 2**40), keys)
def test_sample(size, key):
    found = sample(size, min(size, 30), key).tolist()
    assert found == [references.permuted(i, size, key) for i in range(min(size, 30))]
    assert len(set(found)) == len(found)


@quick
@given(any_lengths)
def test_sort(lengths):
    order, runs = sort_rows(int32(lengths))
    assert order.tolist() == references.sorted_rows(lengths)
    assert np.diff(runs).tolist() == [count for _, count in sorted(Counter(lengths).items(), reverse=True)]


@pytest.mark.parametrize("longest", [512, 10**6])
def test_sort_of_many_rows(longest):
    lengths = np.random.default_rng(0).integers(0, longest, 2**21 + 3, np.int32)
    assert np.array_equal(sort_rows(lengths)[0], np.argsort(-lengths, kind="stable"))


def test_cut_on_every_tiny_input():
    for lengths in itertools.combinations_with_replacement([5, 3, 2, 1, 0], 5):
        for max_rows, max_tokens in itertools.product([1, 2, 9], range(1, 12)):
            offsets = cut_by_budget(int32(lengths), int32(range(5)), max_rows, max_tokens)
            assert np.diff(offsets).tolist() == references.budget_sizes(lengths, max_rows, max_tokens)


@quick
@given(st.lists(st.integers(90, 120), max_size=60), st.integers(120, 900), keys)
def test_blur_and_gather(lengths, max_tokens, key):
    widths = int32(lengths)
    order = sort_rows(widths)[0]
    offsets = cut_by_budget(widths, order, 99, max_tokens)
    expected = references.blurred(lengths, cut(order, offsets), max_tokens, key)
    blur_cuts(widths, order, offsets, max_tokens, key)
    assert cut(*gather_batches(order, offsets, np.arange(len(expected))[::-1])) == expected[::-1]
    assert all(widths[rows[0]] == widths[rows].max() <= max_tokens // len(rows) for rows in expected)


def split_costs(lengths, parts, ranks, batch_size):
    indices = np.arange(len(lengths))
    step, pieces = int64([0, len(lengths)]), int64([parts])
    batches = cut(indices, Widths(int32(lengths)).split_steps(indices, step, pieces, pieces, 0, ranks, batch_size))
    assert sorted(indices) == list(range(len(lengths)))
    costs = [len(rows) * max(lengths[row] for row in rows) for rows in batches]
    assert len(costs) == parts * ranks
    assert max(costs) <= batch_size * max(lengths)
    return [sum(costs[rank::ranks]) for rank in range(ranks)]


def test_split_equals_brute_force_on_every_small_input():
    for rows, parts in itertools.product(range(1, 7), range(1, 4)):
        for lengths in itertools.combinations_with_replacement([0, 2, 3, 7], rows) if parts <= rows else ():
            for batch_size in {-(-rows // parts), rows}:
                assert split_costs(lengths, parts, 1, batch_size) == [
                    references.cheapest_split(lengths, parts, batch_size)
                ]


@quick
@given(st.lists(st.integers(0, 500), min_size=8, max_size=50), st.integers(1, 8), st.integers(0, 3))
def test_split_equals_the_plain_recurrence(lengths, parts, spare):
    batch_size = -(-len(lengths) // parts) + spare
    assert split_costs(lengths, parts, 1, batch_size) == [references.cheapest_sorted_split(lengths, parts, batch_size)]


@quick
@given(st.lists(st.integers(0, 500), min_size=24, max_size=90), st.integers(1, 4), st.integers(2, 6))
def test_split_on_ranks_keeps_rows_and_memory(lengths, parts, ranks):
    batch_size = -(-len(lengths) // (parts * ranks))
    assert max(split_costs(lengths, parts, ranks, batch_size)) <= parts * batch_size * max(lengths)


@quick
@given(st.lists(st.integers(0, 6), max_size=9), st.integers(1, 4), st.data())
def test_balance(sizes, step_batches, data):
    offsets = np.cumsum([0, *sizes])
    lengths = data.draw(st.lists(st.integers(0, 9) | st.just(2**31 - 1), min_size=sum(sizes), max_size=sum(sizes)))
    indices = int64(data.draw(st.permutations(range(sum(sizes)))))
    batches = cut(indices.tolist(), offsets)
    steps = (batches[first : first + step_batches] for first in range(0, len(batches), step_batches))
    balance_steps(int32(lengths), indices, offsets, step_batches)
    assert cut(indices, offsets) == [batch for step in steps for batch in references.balanced(lengths, step)]


def test_balance_refuses_a_row_that_has_no_length():
    with pytest.raises(IndexError):
        balance_steps(int32([3, 4]), int64([0, 2]), int64([0, 1, 2]), 2)


def packing_of(lengths, capacity):
    kinds, counts = np.unique(lengths, return_counts=True)
    return Packing(int32(kinds[::-1]), int64(counts[::-1]), capacity)


def dealt(packing, lengths, capacity):
    widths = int32(lengths)
    order = sort_rows(widths)[0]
    indices, offsets = packing.deal(order, 1)
    for _ in range(2):
        assert sorted(indices) == list(range(len(lengths)))
        assert all(0 < widths[rows].sum() <= capacity for rows in cut(indices, offsets))
        trade_rows(widths, order, indices, offsets, capacity, 2)
    return len(offsets) - 1


histograms = st.sampled_from([10, 64, 150, 5000]).flatmap(
    lambda c: st.tuples(st.lists(st.integers(1, c), max_size=40), st.just(c))
)


@quick
@given(histograms)
def test_best_fit(histogram):
    assert dealt(packing_of(*histogram).best_fit(), *histogram) == references.best_fit_packs(*histogram)


@quick
@given(histograms)
def test_least_slack(histogram):
    assert dealt(packing_of(*histogram).least_slack(10**9), *histogram) == references.least_slack_packs(*histogram)


@quick
@given(histograms, st.sampled_from([0, 300, 10**5, 10**9]))
def test_packers_that_stop_early_lose_no_row(histogram, effort):
    packs = dealt(packing_of(*histogram).relaxed(effort).least_slack(effort // 100).best_fit(), *histogram)
    assert packs * histogram[1] >= sum(histogram[0])


@quick
@given(st.lists(st.integers(3, 20), min_size=1, max_size=7))
def test_relaxed_packing_of_many_copies_is_near_the_exact_optimum(lengths):
    packs = dealt(packing_of(lengths * 100, 30).relaxed(10**9).best_fit(), lengths * 100, 30)
    assert packs <= 100 * references.fewest_packs(lengths, 30) + len(set(lengths))


@quick
@given(st.lists(st.integers(0, 2**37) | st.integers(0, 9), min_size=1, max_size=7).filter(any), keys, st.data())
def test_mix(counts, key, data):
    position = data.draw(st.integers(0, sum(counts) - 1))
    source, drawn = references.mixed(counts, position)
    row = references.permuted(drawn % 11, 11, references.subkey(references.subkey(key, source), drawn // 11))
    found = mix(np.cumsum([0, *counts]), int64([11] * len(counts)), key, int64([position]))
    assert (found[0][0], found[1][0]) == (source, row)
