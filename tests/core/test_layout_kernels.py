import itertools

import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from references import quick

from fastbatch._core.layout import KEEP_FIRST, KEEP_LEFT, KEEP_NONE, lay_out, prefix_tree, sort_prefixes

LEADS = {"none": KEEP_NONE, "first": KEEP_FIRST, "left": KEEP_LEFT}
masks = st.integers(1, 9).flatmap(
    lambda width: st.lists(st.lists(st.booleans(), min_size=width, max_size=width).filter(any), min_size=1, max_size=7)
)
costs = st.tuples(st.sampled_from([0, 3, 40, 10**6]), st.integers(0, 4), st.integers(0, 2))


@references.settings(quick, max_examples=400)
@given(masks, st.integers(0, 20), st.sampled_from(list(LEADS)), st.booleans(), costs)
def test_lay_out(mask, more_padding, lead, keeps_next, costs):
    mask = [row + [False] * more_padding for row in mask]
    flags, width = np.ravel(mask), len(mask[0])
    groups, block, sizes = lay_out(np.array(mask), LEADS[lead], keeps_next, costs)
    order, cu_seqlens, gather, scatter, token_slots, slot_tokens, slot_places = np.split(block, np.cumsum(sizes)[:-1])
    kept = [[i * width + c for c in references.kept_columns(row, lead, keeps_next)] for i, row in enumerate(mask)]
    lengths = list(map(len, kept))

    assert references.groups_cost([group[:2] for group in groups], costs) == references.cheapest_groups(lengths, costs)
    members = np.split(references.sorted_rows(lengths), np.cumsum([group[0] for group in groups])[:-1])
    assert order.tolist() == [row for rows in members for row in sorted(rows)]
    for group, rows in zip(groups, members, strict=True):
        assert group == (len(rows), lengths[rows[0]], np.take(lengths, rows).sum(), np.array(mask)[rows].sum())
    assert [gather[a:b].tolist() for a, b in itertools.pairwise(cu_seqlens)] == [kept[row] for row in order]
    assert gather[scatter].tolist() == [references.place_taken(p, kept[p // width]) for p in range(flags.size)]

    same_groups, line, line_sizes = lay_out(np.array(mask), LEADS[lead], keeps_next, costs, with_slots=False)
    assert (same_groups, line.tolist(), line_sizes) == (groups, block[: sum(sizes[:4])].tolist(), sizes[:4])

    widths = [group_width for rows, group_width, _, _ in groups for _ in range(rows)]
    starts = np.cumsum([0, *widths])
    assert starts[-1] == len(slot_places)
    for i, row in enumerate(order):
        own, end = range(cu_seqlens[i], cu_seqlens[i + 1]), starts[i] + lengths[row]
        assert token_slots[own].tolist() == list(range(starts[i], end))
        assert slot_places[starts[i] : end].tolist() == kept[row]
        assert slot_tokens[starts[i] : starts[i + 1]].tolist() == [*own, *[own[-1]] * (widths[i] - len(own))]
        assert all(place // width == row and not flags[place] for place in slot_places[end : starts[i + 1]])


@pytest.mark.parametrize("lead", LEADS.values())
@pytest.mark.parametrize("mask", [np.zeros((0, 3), bool), np.zeros((2, 0), bool), np.array([[1, 0], [0, 0]], bool)])
def test_there_is_no_layout_without_a_token_in_each_row(mask, lead):
    assert lay_out(mask, lead, True, (1, 1, 1)) is None


def test_any_strides_give_one_layout():
    mask = np.tril(np.ones((5, 5), bool))
    blocks = [lay_out(m, KEEP_NONE, False, (1, 1, 1))[1] for m in (mask, np.asfortranarray(mask))]
    assert np.array_equal(*blocks)


@pytest.mark.parametrize(("mask", "lead"), [(np.ones(3, bool), 0), (np.ones((2, 2)), 0), (np.ones((2, 2), bool), 7)])
def test_what_is_no_mask_is_refused(mask, lead):
    with pytest.raises(ValueError, match="matrix of bools"):
        lay_out(mask, lead, False, (1, 1, 1))


# With few values, rows often begin alike, are equal, or end inside each other.
values = st.sampled_from([0, 1, -(2**63), 2**63 - 1])
token_rows = st.integers(1, 2).flatmap(
    lambda depth: st.lists(st.lists(st.tuples(*[values] * depth), min_size=1, max_size=6), min_size=1, max_size=9)
)


@references.settings(quick, max_examples=400)
@given(token_rows, st.randoms())
def test_prefix_tree(rows, generator):
    width = max(map(len, rows)) + generator.randint(0, 2)
    starts = [i * width + generator.randint(0, width - len(row)) for i, row in enumerate(rows)]
    places = [list(range(start, start + len(row))) for start, row in zip(starts, rows, strict=True)]
    mask, tokens = np.zeros(len(rows) * width, bool), np.full((len(rows) * width, len(rows[0][0])), 7)
    mask[np.concatenate(places)], tokens[np.concatenate(places)] = True, np.concatenate(rows)
    block, sizes = prefix_tree(mask.reshape(-1, width), tokens.reshape(len(rows), width, -1))
    of_queries, of_keys, gather, scatter, keys = np.split(block, np.cumsum(sizes)[:-1])

    branches = references.prefix_tree(rows)
    line = [prefix for _, new in branches for prefix in new]
    assert np.diff(of_queries, prepend=0).tolist() == [0, *(len(new) for _, new in branches)]
    assert gather.tolist() == [places[row][len(prefix) - 1] for row, new in branches for prefix in new]
    of_rows = [[line.index(prefix) for prefix in references.prefixes_of(row)] for row in rows]
    assert [keys[a:b].tolist() for a, b in itertools.pairwise(of_keys)] == [of_rows[row] for row, _ in branches]
    assert of_keys[-1] == len(keys)
    for place, token in enumerate(scatter):
        row = place // width
        assert token == of_rows[row][np.clip(place - starts[row], 0, len(rows[row]) - 1)]


@quick
@given(st.lists(st.lists(values, max_size=5), max_size=9))
def test_sort_prefixes(rows):
    order, shared = sort_prefixes(np.fromiter(itertools.chain(*rows), np.int64), np.cumsum([0, *map(len, rows)]))
    assert order.tolist() == sorted(range(len(rows)), key=rows.__getitem__)
    counts = [references.distinct_prefixes([rows[row] for row in order[:end]]) for end in range(len(rows) + 1)]
    assert shared.tolist() == [len(rows[row]) - new for row, new in zip(order, np.diff(counts), strict=True)]


@pytest.mark.parametrize("mask", [np.zeros((0, 3)), np.zeros((2, 0)), [[1, 0], [0, 0]], [[1, 0, 1]]])
def test_there_is_no_tree_with_an_empty_row_or_a_gap(mask):
    assert prefix_tree(np.array(mask, bool), np.zeros((*np.shape(mask), 1), np.int64)) is None


def test_values_that_do_not_fit_their_rows_are_refused():
    for shape in ((2, 3), (2, 2, 1), (2, 3, 0)):
        with pytest.raises(ValueError, match="for each place"):
            prefix_tree(np.ones((2, 3), bool), np.zeros(shape, np.int64))
    with pytest.raises(ValueError, match="offsets"):
        sort_prefixes(np.zeros(3, np.int64), np.array([0, 4]))
