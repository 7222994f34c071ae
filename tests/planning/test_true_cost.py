"""Plans of rows that have several parts, fractions or a cost of attention, and how new their mates are."""

from collections import defaultdict

import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from mates import met_again, padding_in
from planners import BatchPlanner, PackPlanner
from references import quick

from fastbatch.planning.planner import UnevenRanks

seeds = st.integers(0, 10**6)


def drawn_sizes(seed, rows, parts, fractions):
    sizes = np.random.default_rng(seed).geometric(0.03, (rows, parts)) - 1
    return sizes * 0.37 if fractions else sizes


any_sizes = st.builds(drawn_sizes, seeds, st.integers(0, 500), st.integers(1, 4), st.booleans())


def cost_of(sizes, multiple=None, quadratic=None):
    widths = np.ceil(sizes.max(axis=0) / multiple) * multiple if multiple else sizes.max(axis=0)
    return len(sizes) * (widths + (widths * widths / quadratic if quadratic else 0)).sum()


@references.settings(quick, max_examples=500)
@given(
    any_sizes,
    st.fixed_dictionaries(
        {
            "max_tokens": st.integers(30, 3000),
            "batch_size": st.none() | st.integers(1, 40),
            "strategy": st.sampled_from(["uniform", "sorted"]),
            "pad_to_multiple_of": st.sampled_from([None, 8]),
            "quadratic": st.sampled_from([None, 70]),
            "too_long": st.sampled_from(["drop", "alone"]),
            "drop_last": st.booleans(),
            "world_size": st.integers(1, 3),
        }
    ),
)
def test_no_batch_passes_its_budget_and_every_row_comes_once(sizes, options):
    def fits(rows):
        return cost_of(sizes[rows], options["pad_to_multiple_of"], options["quadratic"]) <= options["max_tokens"]

    try:
        planner = BatchPlanner(sizes, **options)
    except UnevenRanks:
        assert options["world_size"] > 1
        return
    too_long = {row for row in range(len(sizes)) if not fits([row])}
    for epoch in (0, 1, 17, 0):
        plan = planner.plan(epoch)
        assert sorted([*plan.indices, *plan.dropped]) == list(range(len(sizes)))
        assert options["drop_last"] or set(plan.dropped) == (too_long if options["too_long"] == "drop" else set())
        assert (len(plan), len(plan) % options["world_size"]) == (planner.batches, 0)
        assert all(fits(rows) or (len(rows) == 1 and options["too_long"] == "alone") for rows in plan)
        assert all(0 < len(rows) <= (options["batch_size"] or len(sizes)) for rows in plan)
    assert plan == BatchPlanner(sizes, **options).plan(0)


@quick
@given(
    any_sizes, st.sampled_from(["uniform", "sorted", "random", "split", "unpadded"]), st.booleans(), st.integers(1, 3)
)
def test_every_strategy_takes_parts_and_fractions(sizes, strategy, drop_last, ranks):
    options = {"micro_batches": 2} if strategy in ("split", "unpadded") else {}
    drop_last = drop_last or len(sizes) < ranks
    planner = BatchPlanner(sizes, 6, strategy=strategy, drop_last=drop_last, world_size=ranks, **options)
    plan = planner.plan(1)
    assert sorted([*plan.indices, *plan.dropped]) == list(range(len(sizes)))
    assert len(plan.dropped) == (len(sizes) % (6 * ranks) if drop_last else 0)
    assert len(plan) == planner.batches
    wanted = sizes[plan.indices].sum() if strategy == "unpadded" else sum(cost_of(sizes[rows]) for rows in plan)
    assert planner.computed(plan) == pytest.approx(wanted)


@quick
@given(any_sizes, st.integers(50, 900))
def test_packs_hold_the_sum_of_their_rows_parts(sizes, capacity):
    plan = PackPlanner(sizes, capacity, too_long="drop").plan(1)
    assert sorted([*plan.indices, *plan.dropped]) == list(range(len(sizes)))
    assert all(sizes[rows].sum() <= capacity for rows in plan)
    assert all(sizes[row].sum() > capacity for row in plan.dropped)


@quick
@given(seeds, st.integers(1, 3), st.sampled_from([{"max_tokens": 3000}, {"batch_size": 9}]), st.integers(1, 3))
def test_with_rounding_and_drop_last_a_width_has_one_shape_but_for_one_remainder(seed, parts, limit, ranks):
    sizes = np.minimum(drawn_sizes(seed, 900, parts, False) + 1, 200)
    planner = BatchPlanner(sizes, **limit, pad_to_multiple_of=16, drop_last=True, world_size=ranks, seed=seed)
    for epoch in range(2):
        shapes = defaultdict(list)
        for rows in planner.plan(epoch):
            shapes[tuple(-(-sizes[rows].max(axis=0) // 16))].append(len(rows))
        assert sum(size != max(own) for own in shapes.values() for size in own) <= ("max_tokens" in limit)


def test_two_independent_parts_both_have_little_padding(lengths_in):
    generator = np.random.default_rng(0)
    sizes = np.column_stack([generator.choice(lengths_in(name), 20_000) for name in ("Dolly", "IMDb")])
    planner = BatchPlanner(sizes, max_tokens=8192)
    for plan in map(planner.plan, range(3)):
        assert padding_in(plan, sizes) < 0.05
        assert len(plan) <= 1.12 * sizes.sum() / 8192
    assert met_again(planner.plan(0), planner.plan(1)) < 0.4


@pytest.mark.parametrize("strategy", ["uniform", "split"])
@pytest.mark.parametrize("varying", [0, 1, 2])
def test_whichever_part_varies_is_grouped_by(strategy, varying):
    sizes = np.full((640, 3), 20) + np.arange(3)
    sizes[:, varying] = np.random.default_rng(0).choice([5, 400], 640)
    options = {"micro_batches": 2, "pieces": 4} if strategy == "split" else {}
    assert padding_in(BatchPlanner(sizes, 16, strategy=strategy, **options).plan(0), sizes) < 0.03


def test_quadratic_counts_in_budgets_in_cuts_and_between_ranks():
    assert np.diff(BatchPlanner([100] * 8, max_tokens=800, quadratic=100).plan(0).offsets).tolist() == [4, 4]

    def first_batch(lengths, size, quadratic, **options):
        plan = BatchPlanner(lengths, size, quadratic=quadratic, **options).plan(0)
        return sorted(next(np.take(lengths, rows).tolist() for rows in plan if 0 in rows))

    cutting = {"strategy": "split", "micro_batches": 1, "pieces": 2}
    assert first_batch([100, 60, 10], 3, None, **cutting) == [60, 100]
    assert first_batch([100, 60, 10], 3, 10, **cutting) == [100]
    dealing = {"strategy": "unpadded", "world_size": 2}
    assert first_batch([100, 60, 50, 20, 10, 5], 3, None, **dealing) == [5, 20, 100]
    assert first_batch([100, 60, 50, 20, 10, 5], 3, 10, **dealing) == [5, 10, 100]


@pytest.mark.parametrize(
    ("name", "by_budget", "again", "padding"),
    [
        ("train-clean-100", False, 0.15, 0.01),
        ("dev-clean", False, 0.4, 0.1),
        ("train-clean-100", True, 0.25, 0.01),
        ("dev-clean", True, 0.5, 0.05),
    ],
)
@pytest.mark.parametrize("unit", [1, 16_000], ids=["samples", "seconds"])
def test_batch_mates_are_new_where_lengths_seldom_tie(lengths_in, name, again, padding, unit, by_budget):
    lengths = lengths_in(name) / unit
    planner = BatchPlanner(lengths, **{"max_tokens": int(32 * lengths.mean())} if by_budget else {"batch_size": 32})
    for epoch in range(3):
        assert met_again(planner.plan(epoch), planner.plan(epoch + 1)) < again
        assert padding_in(planner.plan(epoch), lengths) < padding


@pytest.mark.parametrize(("capacity", "again"), [(8192, 0.1), (131_072, 0.15)])
def test_packs_look_like_random_draws(lengths_in, capacity, again):
    lengths = lengths_in("GSM8K")
    planner = PackPlanner(lengths, capacity)
    assert planner.batches == -(-lengths.sum() // capacity)
    assert np.mean([lengths[rows].std() for rows in planner.plan(0)]) > 0.9 * lengths.std()
    assert met_again(planner.plan(0), planner.plan(1)) < again
