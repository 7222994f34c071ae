"""The kernels for rows of several parts, pools and refilled packs."""

import itertools

import mate_references as plain
import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from references import quick

from fastbatch._core.packs import Packing, refill_packs
from fastbatch._core.parts import Lineup, Pools, Widths
from fastbatch._core.plans import cut_by_budget, shuffle_segments, sort_rows, stream_key

NO_LIMIT = 1 << 62
keys = st.integers(0, 2**64 - 1)
seeds = st.integers(0, 10**6)


def drawn_widths(seed, rows, parts, top):
    return np.random.default_rng(seed).integers(0, top, (rows, parts), np.int32)


def widths_of(least_rows=1, least_parts=2):
    sizes = st.integers(least_rows, 150), st.integers(least_parts, 4), st.sampled_from([3, 40, 5000, 2**28])
    return st.builds(drawn_widths, seeds, *sizes)


def cut(values, offsets):
    return [np.array(values[a:b]).tolist() for a, b in itertools.pairwise(offsets)]


@quick
@given(st.integers(0, 40), keys)
def test_quick_shuffle(size, key):
    found = shuffle_segments(None, np.array([0, size]), key, quick=True)
    assert found.tolist() == references.shuffled(range(size), references.subkey(key, 0), quick=True)


def test_every_order_of_the_quick_shuffle_is_equally_likely():
    orders = shuffle_segments(None, np.arange(0, 48_001, 4), 1, quick=True).reshape(-1, 4) % 4
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert 400 < counts.min() <= counts.max() < 600


@quick
@given(st.lists(st.integers(0, 30), max_size=400), st.integers(1, 99), st.integers(1, 900), st.integers(1, 5))
def test_cut_into_batches_of_like_sizes(lengths, max_rows, max_tokens, alike):
    falling = sorted(lengths, reverse=True)
    offsets = cut_by_budget(np.int32(falling), np.arange(len(falling), dtype=np.int32), max_rows, max_tokens, alike)
    assert np.diff(offsets).tolist() == plain.alike_sizes(falling, max_rows, max_tokens, alike)


@quick
@given(widths_of(), st.integers(1, 9), st.sampled_from([200, 50_000, NO_LIMIT]), st.integers(0, 2), keys)
def test_tile_cut_and_widest(widths, max_rows, max_tokens, first, key):
    order, listed = sort_rows(widths[:, 0].copy())[0], widths.tolist()
    expected = [*order[:first], *plain.tiled(listed, order[first:].tolist(), max_rows, max_tokens, key)]
    rows = Lineup(Widths(widths), order)
    rows.tile(first, max_rows, max_tokens, key)
    assert order.tolist() == expected
    offsets = rows.cut(max_rows, max_tokens, False)
    assert cut(order, offsets) == plain.greedy_batches(listed, expected, max_rows, max_tokens)
    assert rows.widest(offsets).tolist() == [plain.widest(listed, batch) for batch in cut(order, offsets)]


@quick
@given(seeds, st.integers(1, 200), st.integers(2, 4), st.integers(1, 30), st.integers(10, 300))
def test_full_batches_have_as_many_rows_as_their_width_allows(seed, count, parts, max_rows, max_tokens):
    widths, order = drawn_widths(seed, count, parts, 9) + 1, np.arange(count, dtype=np.int32)
    rows = Lineup(Widths(widths), order)
    offsets = rows.cut(max_rows, max_tokens, True)
    assert sorted(order) == list(range(count))
    roomy = max_tokens // widths.max(axis=0).sum() >= parts
    for batch, widest in zip(cut(order, offsets), rows.widest(offsets), strict=True):
        room = max(min(max_rows, max_tokens // widest.sum()), 1)
        assert len(batch) == room if roomy and batch[-1] != order[-1] else len(batch) <= room
        assert widths[batch].max(axis=0).tolist() == widths[batch[:parts]].max(axis=0).tolist() == widest.tolist()


@quick
@given(widths_of(least_parts=1), st.sampled_from([0, 30, 1e4, 1e18]), st.integers(0, 4), seeds, keys)
def test_pools(widths, price, pinned, seed, key):
    sizes = np.sort(np.random.default_rng(seed).integers(1, 4, len(widths)))
    offsets, budget = np.append(0, sizes.cumsum()), int(2.5 * widths.max(axis=0).sum())
    expected = plain.pools(widths.tolist(), sizes.tolist(), budget, price, key)
    pools, order = Pools(Widths(widths), offsets, budget, price, key), np.arange(offsets[-1], dtype=np.int32)
    assert (pools.groups, pools.added) == (len(expected), sum(added for _, added in expected))
    batches, stirred, numbers = cut(order, offsets), [], itertools.count()
    for group, added in expected:
        own = batches[group.start : group.stop]
        is_pool = len(group) > 1 and (added or widths.shape[1] > 1)
        stirred += (
            plain.stirred(own, pinned, references.subkey(key, next(numbers))) if is_pool else itertools.chain(*own)
        )
    pools.stir(order, pinned, key)
    assert order.tolist() == stirred
    assert [own[:pinned] for own in cut(order, offsets)] == [own[:pinned] for own in batches]


def split(widths, fewest, most, pass_cost, ranks, batch_size):
    indices, pieces = np.arange(len(widths)), (np.array([fewest]), np.array([most]))
    offsets = Widths(widths).split_steps(indices, np.array([0, len(widths)]), *pieces, pass_cost, ranks, batch_size)
    assert sorted(indices) == list(range(len(widths)))
    return [plain.cost(widths.tolist(), batch) for batch in cut(indices, offsets)]


@quick
@given(seeds, st.integers(2, 20), st.integers(2, 4), st.integers(0, 9))
def test_a_step_of_several_parts_is_halved_at_the_least_cost(seed, rows, parts, spare):
    widths, size = drawn_widths(seed, rows, parts, 50), -(-rows // 2) + spare
    limit = min(size, rows) * int(widths.max(axis=0).sum())
    assert sum(split(widths, 2, 2, 0, 1, size)) == plain.cheapest_halving(widths.tolist(), limit)


@quick
@given(widths_of(least_rows=24), st.integers(1, 6), st.integers(1, 4))
def test_a_step_of_several_parts_keeps_its_rows_and_memory_on_any_ranks(widths, pieces, ranks):
    size = -(-len(widths) // (pieces * ranks))
    costs = split(widths, pieces, pieces, 0, ranks, size)
    assert len(costs) == pieces * ranks
    assert max(costs) <= size * int(widths.max(axis=0).sum())


@quick
@given(st.lists(st.integers(0, 300), min_size=8, max_size=30), st.integers(0, 900))
def test_a_step_is_cut_into_the_pieces_that_cost_least_with_their_passes(lengths, pass_cost):
    costs = split(np.int32(lengths)[:, None], 1, 6, pass_cost, 1, len(lengths))
    totals = [references.cheapest_sorted_split(lengths, n, len(lengths)) + n * pass_cost for n in range(1, 7)]
    assert (sum(costs) + len(costs) * pass_cost, len(costs)) == (min(totals), 1 + np.argmin(totals))


def test_refill():
    compared = 0
    for seed in range(300):
        generator, key = np.random.default_rng(seed), stream_key(seed)
        lengths, capacity = generator.integers(1, 40, generator.integers(2, 90), np.int32), 40 + seed
        indices, offsets = packing_of(lengths, capacity).deal(sort_rows(lengths)[0], key)
        before = cut(indices, offsets)
        refill_packs(lengths, indices, offsets, capacity, key)
        assert sorted(indices) == list(range(len(lengths)))
        assert all(0 < lengths[pack].sum() <= capacity for pack in cut(indices, offsets))
        if len(before) > 1 and (expected := plain.refilled_at_first_try(before, lengths.tolist(), capacity, key)):
            assert cut(indices, offsets) == expected
            compared += 1
    assert compared > 150


def packing_of(lengths, capacity):
    kinds, counts = np.unique(lengths, return_counts=True)
    return Packing(np.int32(kinds[::-1]), np.int64(counts[::-1]), capacity).least_slack(10**8).best_fit()


@pytest.mark.parametrize("rows", [1, 5000, 700_001])
def test_refilled_patterns_hold_the_same_rows_in_as_many_mixed_packs(rows):
    lengths = np.random.default_rng(0).integers(1, 60, rows, np.int32)
    packing = packing_of(lengths, 1000)
    indices, offsets = packing.refilled(5).deal(sort_rows(lengths)[0], 1)
    assert len(offsets) - 1 == len(packing)
    assert np.array_equal(np.sort(indices), np.arange(rows))
    sums, squares = (np.add.reduceat(lengths[indices] ** power, offsets[:-1]) for power in (1, 2))
    assert sums.max() <= 1000
    assert np.mean(squares / np.diff(offsets) - (sums / np.diff(offsets)) ** 2) >= 0.8 * lengths.var()
