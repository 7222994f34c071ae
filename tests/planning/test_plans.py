import json
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import references
import samples
from hypothesis import given
from hypothesis import strategies as st
from planners import BatchPlanner, PackPlanner, ShapePlanner, padded_tokens
from references import quick

import fastbatch as fb
from fastbatch._core.parts import Widths
from fastbatch.planning.planner import UnevenRanks

KINDS = {
    "random": lambda n, **o: BatchPlanner(n, 5, strategy="random", **o),
    "sorted": lambda n, **o: BatchPlanner(n, 5, strategy="sorted", **o),
    "uniform": lambda n, **o: BatchPlanner(n, 5, **o),
    "split": lambda n, **o: BatchPlanner(n, 3, strategy="split", micro_batches=2, pieces=3, **o),
    "budget": lambda n, **o: BatchPlanner(n, 9, max_tokens=200, pad_to_multiple_of=8, too_long="drop", **o),
    "packs": lambda n, **o: PackPlanner(n, 200, 2, too_long="drop", **o),
    "shapes": lambda n, **o: ShapePlanner(np.stack([n % 3, n % 2], axis=1), 4, **o),
    "unpadded": lambda n, **o: BatchPlanner(n, 5, strategy="unpadded", micro_batches=2, **o),
}
BY_COST = {
    "two parts": lambda n, **o: BatchPlanner(np.column_stack([n, n * 7 % 90]), 5, **o),
    "two parts, budget": lambda n, **o: BatchPlanner(np.column_stack([n, n * 7 % 90]), max_tokens=900, **o),
    "two parts, split": lambda n, **o: KINDS["split"](np.column_stack([n, n * 7 % 90]), **o),
    "seconds": lambda n, **o: BatchPlanner(n / 16, max_tokens=40, **o),
    "quadratic": lambda n, **o: BatchPlanner(n, max_tokens=1500, quadratic=100, **o),
    "large packs": lambda n, **o: PackPlanner(n, 700, **o),
}


def sets_of(plan):
    return {frozenset(batch.tolist()) for batch in plan}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("world_size", range(1, 65, 8))
@references.settings(quick, max_examples=40)
@given(rows=st.integers(0, 900), more_ranks=st.integers(0, 7), drop_last=st.booleans(), seed=st.integers(0, 99))
def test_every_row_once_in_equal_steps_within_budgets(kind, world_size, rows, more_ranks, drop_last, seed):
    lengths, world_size = np.random.default_rng(seed).geometric(0.02, rows) - 1, world_size + more_ranks
    options = {"drop_last": drop_last, "seed": seed}
    too_long = set(np.flatnonzero(lengths > 200)) if kind in ("budget", "packs") else set()
    try:
        planner = KINDS[kind](lengths, world_size=world_size, **options)
    except UnevenRanks:
        assert not drop_last
        batches = -(-rows // 3) if kind == "split" else KINDS[kind](lengths, **options).batches
        assert -(-batches // world_size) * world_size > rows - len(too_long)
        return
    for epoch in range(2):
        plan = planner.plan(epoch)
        assert sorted([*plan.indices, *plan.dropped]) == list(range(rows))
        assert set(plan.dropped) >= too_long if drop_last else set(plan.dropped) == too_long
        assert len(plan) == planner.batches
        assert len(plan) % world_size == 0
        assert np.diff(plan.offsets).min(initial=1) >= 1
        if kind == "budget":
            assert padded_tokens(plan, -(-lengths // 8) * 8).max(initial=0) <= 200
        if kind == "packs":
            assert all(lengths[batch].sum() <= 400 for batch in plan)
        elif kind != "split":
            assert np.diff(plan.offsets).max(initial=0) <= planner.spec.batch_size
        if kind == "shapes":
            assert all(len(set(lengths[batch] % 6)) == 1 for batch in plan)


def golden_plans(version):
    lengths = np.array([(i * i * 37 + 11 * i) % 181 + 20 for i in range(40)])
    return {
        f"{kind}, {ranks} ranks": [
            batch.tolist()
            for batch in make(lengths, seed=7, world_size=ranks, drop_last=ranks == 3, version=version).plan(2)
        ]
        for kind, make in (KINDS if version == 1 else KINDS | BY_COST).items()
        for ranks in (1, 2, 3)
    } | {"mixture": list(fb.Mixture({"a": range(9), "b": range(10, 13)}, 20, alpha=0.5, seed=7))}


@pytest.mark.parametrize(("version", "name"), [(1, "plans.json"), (2, "plans-2.json")])
def test_golden_plans(version, name):
    """Saved state relies on these. If they must change, add to PLAN_VERSIONS and keep making the old ones."""
    assert golden_plans(version) == json.loads((Path(__file__).parents[1] / "golden" / name).read_text())


def test_seeds_and_epochs_are_separate_streams():
    lengths = np.arange(100)
    assert BatchPlanner(lengths, 4, seed=1).plan(0) != BatchPlanner(lengths, 4, seed=0).plan(1)
    assert BatchPlanner(lengths, 4, seed=1).plan(3) == BatchPlanner(lengths.tolist(), 4, seed=1).plan(3)


def test_a_long_row_does_not_shrink_the_batch_before_it():
    assert sets_of(BatchPlanner([500, 500, 500, 500, 2000], max_tokens=2000).plan(0)) == {
        frozenset({0, 1, 2, 3}),
        frozenset({4}),
    }


def test_the_budget_counts_padded_and_rounded_width():
    assert sets_of(BatchPlanner([1, 1, 8], max_tokens=10).plan(0)) == {frozenset({0, 1}), frozenset({2})}
    assert len(BatchPlanner([1, 1, 8], max_tokens=10, pad_to_multiple_of=8).plan(0)) == 3


def test_a_row_over_the_budget():
    with pytest.raises(ValueError, match=r"row 1 has 201 tokens, more than max_tokens=200 \(1 row does\)"):
        BatchPlanner([5, 201, 7], max_tokens=200)
    assert BatchPlanner([5, 201, 7], max_tokens=200, too_long="drop").plan(0).dropped.tolist() == [1]
    assert sets_of(BatchPlanner([5, 201, 7], max_tokens=200, too_long="alone").plan(0)) == {
        frozenset({1}),
        frozenset({0, 2}),
    }


def test_uniform_has_no_sawtooth_and_starts_with_the_costliest():
    lengths = np.arange(1, 401)
    costs = padded_tokens(BatchPlanner(lengths, 2).plan(0), lengths)
    assert costs[0] == costs.max()
    assert 0.4 < np.mean(np.diff(costs) < 0) < 0.6
    assert all(abs(np.corrcoef(costs[:-lag], costs[lag:])[0, 1]) < 0.3 for lag in range(1, 60))


@pytest.mark.parametrize("kind", KINDS)
def test_drop_last_drops_other_rows_each_epoch(kind):
    planner = KINDS[kind](np.arange(103) + 40, drop_last=True, world_size=4)
    dropped = [tuple(planner.plan(epoch).dropped) for epoch in range(4)]
    assert all(dropped)
    assert len(set(dropped)) > 1


def test_ranks_that_cannot_be_evened_out_are_refused():
    with pytest.raises(ValueError, match=r"41 rows .* drop_last"):
        BatchPlanner([3] * 41, 1, world_size=2)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_split_keeps_each_random_step(ranks):
    lengths = np.random.default_rng(0).integers(1, 300, 203)
    random = BatchPlanner(lengths, 4, strategy="random", world_size=ranks).plan(1)
    split = BatchPlanner(lengths, 4, strategy="split", micro_batches=3, world_size=ranks).plan(1)
    assert len(split) == len(random)
    for step in (slice(start, start + 3 * ranks) for start in range(0, len(split), 3 * ranks)):
        assert sorted(np.concatenate(split[step])) == sorted(np.concatenate(random[step]))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_unpadded_keeps_each_random_step_and_each_batchs_size(ranks):
    lengths = np.random.default_rng(0).integers(1, 300, 203)
    random = BatchPlanner(lengths, 4, strategy="random", world_size=ranks).plan(1)
    dealt = BatchPlanner(lengths, 4, strategy="unpadded", micro_batches=3, world_size=ranks).plan(1)
    assert np.array_equal(dealt.offsets, random.offsets)
    assert (dealt == random) == (ranks == 1)
    for step in (slice(start, start + 3 * ranks) for start in range(0, len(dealt), 3 * ranks)):
        assert sorted(np.concatenate(dealt[step])) == sorted(np.concatenate(random[step]))


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"batch_size": 32}, {"max_tokens": 3_200_000}])
@pytest.mark.parametrize("name", ["dev-clean", "train-clean-100"])
def test_batches_change_even_where_lengths_are_nearly_distinct(lengths_in, name, options):
    lengths = lengths_in(name)
    first, second = (sets_of(BatchPlanner(lengths, **options).plan(epoch)) for epoch in range(2))
    assert len(first & second) < 0.2 * len(first)


@pytest.mark.parametrize(
    ("name", "capacity", "packs"),
    [
        ("wikipedia_bert_512", 512, 8_135_727),
        ("GSM8K", 512, 2212),
        ("QNLI", 256, 1090),
        ("IMDb", 512, 728),
        ("squad_1_1_384", 384, 40_196),
    ],
)
def test_packs_needed(data, name, capacity, packs):
    lengths = samples.real_lengths(name)
    plan = fb.pack(lengths, capacity)
    assert len(plan) <= packs
    assert np.add.reduceat(lengths[plan.indices], plan.offsets[:-1]).max() <= capacity
    assert np.array_equal(np.bincount(plan.indices), np.ones(len(lengths)))


@quick
@given(
    st.sampled_from([12, 100, 2**20]).flatmap(lambda c: st.tuples(st.lists(st.integers(0, c), max_size=40), st.just(c)))
)
def test_pack_is_never_worse_than_best_fit(case):
    plan = fb.pack(*case)
    assert len(plan) <= references.best_fit_packs(*case)
    assert sorted(plan.indices) == list(range(len(case[0])))
    assert all(sum(case[0][row] for row in rows) <= case[1] for rows in plan)


@pytest.mark.parametrize(("name", "capacity"), [("GSM8K", 512), ("QNLI", 256), ("IMDb", 512)])
def test_packs_are_hardly_more_than_the_tokens_fill(name, capacity):
    lengths = samples.seeded_lengths(name)
    assert len(fb.pack(lengths, capacity)) <= 1.01 * lengths.sum() / capacity


def test_pack_mates_change_each_epoch(lengths_in):
    speech = lengths_in("dev-clean")
    for lengths, capacity in ((lengths_in("GSM8K"), 512), (speech, 1_000_000)):
        planner = pickle.loads(pickle.dumps(PackPlanner(lengths, capacity)))
        first, second = planner.plan(0), planner.plan(1)
        assert len(first) == len(second)
        assert len(sets_of(first) & sets_of(second)) < 0.3 * len(first)


def test_a_row_over_the_capacity():
    with pytest.raises(ValueError, match=r"row 0 has 4 tokens, more than capacity=3.*Table.split"):
        fb.pack([4], 3)
    assert PackPlanner([4, 2], 3, too_long="drop").plan(0).dropped.tolist() == [0]


def test_too_few_packs_for_one_batch():
    planner = PackPlanner([9, 9, 9], 10, 5, drop_last=True)
    plan = planner.plan(0)
    assert (len(plan), plan.dropped.tolist(), planner.computed(plan)) == (0, [0, 1, 2], 0)


def test_shapes_round_up_and_keep_small_buckets():
    shapes = [(3, 30, 60), (3, 32, 33), (3, 33, 33), (1, 30, 60)]
    assert sets_of(ShapePlanner(shapes, 2, pad_to_multiple_of=32).plan(0)) == set(map(frozenset, [{0, 1}, {2}, {3}]))
    assert ShapePlanner(shapes, 2, pad_to_multiple_of=32, drop_last=True).plan(0).dropped.tolist() == [2, 3]
    assert ShapePlanner(shapes, 1, shuffle=False).plan(0) == ShapePlanner(shapes, 1, shuffle=False).plan(5)
    assert len(ShapePlanner([], 2).plan(0)) == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BatchPlanner([1, -2], 2), "row 1 has the length -2"),
        (lambda: BatchPlanner([1, "2"], 2), "row 1 has the length '2'"),
        (lambda: BatchPlanner(np.array([np.nan]), 2), "row 0 has the length nan"),
        (lambda: BatchPlanner([1, None], 2), "row 1 has the length None"),
        (lambda: BatchPlanner([[1], [2, 3]], 2), "row 1 .*lengths_of"),
        (lambda: BatchPlanner(np.arange(80).reshape(2, 40), 2), "40 parts a row.*lengths_of"),
        (lambda: BatchPlanner([[1, 2], [3, -4]], 2), "row 1 has the length -4"),
        (lambda: BatchPlanner([[1, 2], [3, 4]], max_tokens=6), "row 1 has 7 tokens in 2 parts"),
        (lambda: BatchPlanner([10], max_tokens=15, quadratic=10), r"10 tokens \(20 with attention\)"),
        (lambda: BatchPlanner([1], 1, quadratic=0), "quadratic"),
        (lambda: BatchPlanner([1, 2**70], 2), "row 1 .* between 0 and 2,147,483,647"),
        (lambda: BatchPlanner(range(2**31), 2), "at most 2,147,483,647"),
        (lambda: BatchPlanner([1], 0), "batch_size must be at least 1"),
        (lambda: BatchPlanner([1]), "batch_size, max_tokens"),
        (lambda: BatchPlanner([1], 1, strategy="best"), "strategy must be one of"),
        (lambda: BatchPlanner([1], max_tokens=5, strategy="split"), "max_tokens needs"),
        (lambda: BatchPlanner([1], 1, micro_batches=2), "micro_batches needs"),
        (lambda: BatchPlanner([1] * 10**5, 10, strategy="split", micro_batches=10**4), "too large to cut"),
        (lambda: fb.pack([1], 2**26 + 1), "capacity must be at most"),
        (lambda: ShapePlanner([(1, 2), (3,)], 2), "row 1 has the shape"),
        (lambda: ShapePlanner([(1, 2), (3, -1)], 2), "row 1 has the size -1"),
        (lambda: fb.Plan([0, 1], [0, 2, 1]), "row 1: its offsets decrease"),
        (lambda: fb.report([]), "no rows"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_a_signal_stops_the_cutting_of_steps_before_their_end():
    rows, step = 1 << 21, 1 << 12
    widths, indices = Widths(np.random.default_rng(0).integers(1, 999, rows, np.int32)), np.arange(rows)
    pieces, before = np.full(rows // step, 8), signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
            widths.split_steps(indices, np.arange(0, rows + 1, step), pieces, pieces, 0, 16, 32)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert np.array_equal(indices[-step:], np.arange(rows - step, rows))
