import itertools

import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from references import quick

from fastbatch._core.layout import KEEP_FIRST, KEEP_LEFT, KEEP_NONE, lay_out

LEADS = {"none": KEEP_NONE, "first": KEEP_FIRST, "left": KEEP_LEFT}
masks = st.integers(1, 9).flatmap(
    lambda width: st.lists(st.lists(st.booleans(), min_size=width, max_size=width).filter(any), min_size=1, max_size=7)
)
costs = st.tuples(st.sampled_from([0, 3, 40, 10**6]), st.integers(0, 4), st.integers(0, 2))


@references.settings(quick, max_examples=400)
@given(masks, st.sampled_from(list(LEADS)), st.booleans(), costs)
def test_lay_out(mask, lead, keeps_next, costs):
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
