import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from references import quick

from fastbatch import _core
from fastbatch._core.cells import Chunks, as_lists, cells_of, lines_of, merge_cells, simd
from fastbatch._core.fill import ONES, POSITIONS, VALUES, fill, fill_apart, fill_block, mask_tokens
from fastbatch._core.lists import flat_lengths, read_sequences
from fastbatch._core.packs import Packing, refill_packs, trade_rows
from fastbatch._core.parts import Lineup, Pools, Widths
from fastbatch._core.plans import (
    blur_cuts,
    cut_by_budget,
    gather_batches,
    mix,
    shuffle_segments,
    sort_rows,
)

INT64, FLOAT32 = np.dtype("i8"), np.dtype("f4")
token_rows = st.lists(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-5, 50_000), max_size=40), max_size=8)
integer_types = st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])


def awkward(array, form):
    if form == "strided":
        return np.repeat(array, 2)[::2]
    if form == "reversed":
        return array[::-1].copy()[::-1]
    if form == "swapped":
        return array.astype(array.dtype.newbyteorder())
    return np.frombuffer(b"x" * (form == "misaligned") + array.tobytes(), array.dtype, offset=int(form == "misaligned"))


forms = st.sampled_from(["strided", "reversed", "swapped", "misaligned", "read-only"])


@pytest.mark.skipif("libasan" not in os.environ.get("LD_PRELOAD", ""), reason="only under make sanitize")
def test_the_sanitized_build_is_the_one_under_test():
    modules = list(Path(_core.__file__).parent.glob("*.so"))
    assert modules
    assert all(b"__asan_report" in module.read_bytes() for module in modules)


def test_the_baseline_path_can_be_forced():
    assert simd() in (["baseline"] if os.environ.get("FASTBATCH_SIMD") == "baseline" else ["baseline", "avx2"])


@quick
@given(token_rows, st.integers(0, 9), st.integers(-100, 100), st.booleans())
def test_fill_from_lists(rows, spare, pad, left):
    cells = read_sequences(rows, "x")
    width = cells.longest + spare
    contents = {
        VALUES: rows,
        ONES: [[1] * len(r) for r in rows],
        POSITIONS: [range(3, 3 + len(r)) for r in rows],
    }
    block, _ = fill_block([("x", cells, width, pad, content, left) for content in contents], None, 3)
    assert block.reshape(3, len(rows), width).tolist() == [
        references.padded(r, width, pad, left) for r in contents.values()
    ]
    fill_apart([("x", cells, width, pad, VALUES, left)], batch := {}, np.ndarray.tolist)
    assert batch == {"x": references.padded(rows, width, pad, left)}


@quick
@given(st.lists(st.lists(st.tuples(st.sampled_from([0, 1, -100, 999, 2**40, True]), st.integers(0, 11))), max_size=4))
def test_runs_of_one_object_are_read_as_any_list_is(runs):
    rows = [[value for value, count in own for _ in range(count)] for own in runs]
    assert read_sequences(rows, "x").flat().tolist() == [value for row in rows for value in row]


@quick
@given(token_rows, st.sampled_from([None, [[1]], "text", [0.5], np.ones((1, 1)), np.array([[], [1]], object)]))
def test_flat_lengths(rows, other):
    given_rows = [{"x": row if i % 2 else np.array(row)} for i, row in enumerate(rows)]
    assert flat_lengths(given_rows, "x").tolist() == [*map(len, rows)]
    assert flat_lengths([*given_rows, {"x": other}], "x") is flat_lengths([*given_rows, [1]], "x") is None


@quick
@given(st.lists(st.tuples(st.lists(st.integers(0, 1), max_size=70), integer_types, forms), max_size=6))
def test_fill_widens_awkward_buffers(given_rows):
    cells = read_sequences([awkward(np.array(row, dtype), form) for row, dtype, form in given_rows], "x")
    expected = references.padded([row for row, _, _ in given_rows], 70, 0)
    for dtype in (INT64, FLOAT32):
        assert fill(cells, 70, 0, dtype, False).reshape(-1, 70).tolist() == expected


@pytest.mark.parametrize("width", [127, 129, 300])
@pytest.mark.parametrize("left", [False, True])
def test_fill_on_both_sides_of_what_counts_as_a_short_line(width, left):
    rows = [list(range(1, n + 1)) for n in range(128)]
    for dtype in ("i1", "u2", "i4", "i8"):
        cells = read_sequences([np.array(row, dtype) for row in rows], "x")
        assert fill(cells, width, -3, INT64, left).reshape(-1, width).tolist() == references.padded(
            rows, width, -3, left
        )


@quick
@given(arrays.arrays(integer_types, st.integers(0, 40)))
def test_fill_keeps_extreme_values_or_says_that_they_overflow(row):
    cells = read_sequences([row], "x")
    if any(value >= 2**63 for value in row.tolist()):
        with pytest.raises(ValueError, match="column 'x', row 0 of the batch: a value overflows"):
            cells.flat()
    else:
        assert cells.flat().tolist() == row.tolist()


@quick
@given(st.lists(st.lists(st.lists(st.integers(0, 99), max_size=5), max_size=4), max_size=5), forms, st.data())
def test_locate(chunks, form, data):
    parts = [
        (
            awkward(np.array([n for row in rows for n in row], "i2"), form),
            awkward(np.cumsum([0, *map(len, rows)], dtype=f"i{4 + i % 2 * 4}"), form),
        )
        for i, rows in enumerate(chunks)
    ]
    rows = [row for chunk in chunks for row in chunk]
    indices = np.array(data.draw(st.permutations(range(len(rows)))), np.int64)
    assert as_lists(Chunks(parts).locate(indices, "x", indices)) == [rows[i] for i in indices]


@quick
@given(
    st.lists(
        arrays.arrays("i2", arrays.array_shapes(min_dims=3, max_dims=3, min_side=0, max_side=4)), min_size=1, max_size=3
    )
)
def test_lines(images):
    found = fill(lines_of(images, (4, 5), "x", None), 4, -1, np.dtype("i2"), False).reshape(-1, 4, 5, 4)
    expected = [
        np.pad(a, [(0, n - own) for n, own in zip((4, 5, 4), a.shape, strict=True)], constant_values=-1) for a in images
    ]
    assert np.array_equal(found, expected)


@quick
@given(st.lists(st.lists(st.integers(0, 7), max_size=30), max_size=4), st.integers(0, 2**64 - 1))
def test_mask(rows, key):
    traits = np.arange(8, dtype=np.uint8)
    found = mask_tokens(read_sequences(rows, "x"), None, traits, 99, -100, (0.5, 0.5, 0.25), key)
    assert tuple(cells.flat().tolist() for cells in found) == references.masked(rows, traits, 99, 0.5, 0.5, 0.25, key)
    marks = np.array([token for row in rows for token in row], np.uint8)
    by_marks = mask_tokens(read_sequences(rows, "x"), marks, traits * 0, 99, -100, (0.5, 0.5, 0.25), key)
    assert [cells.flat().tolist() for cells in by_marks] == [cells.flat().tolist() for cells in found]


extremes = st.sampled_from([-(2**63), -(2**31), -1, 2**31 - 1, 2**62, 2**63 - 1])
hostile = st.lists(st.integers(-1, 6) | extremes, max_size=6).map(lambda values: np.array(values, np.int64))
REFUSALS = (ValueError, IndexError, TypeError, MemoryError, OverflowError)


@quick
@given(hostile, hostile)
def test_hostile_offsets_and_indices_give_the_right_rows_or_an_error(offsets, indices):
    valid = len(offsets) and all(0 <= i < len(offsets) - 1 and 0 <= offsets[i] <= offsets[i + 1] <= 5 for i in indices)

    def read():
        return as_lists(Chunks([(np.arange(5), offsets)]).locate(indices, "x", None))

    if valid:
        assert read() == [list(range(offsets[i], offsets[i + 1])) for i in indices]
    else:
        with pytest.raises(REFUSALS):
            read()


@quick
@given(hostile, hostile, hostile, st.integers(-1, 6) | extremes, forms)
def test_hostile_arguments_never_reach_past_a_buffer(a, b, c, number, form):
    """The sanitizers watch this. Whatever is not refused must leave its read-only inputs as they were."""
    widths, order, cuts = awkward(a.astype(np.int32), form), awkward(b.astype(np.int32), form), awkward(c, form)
    cells = read_sequences([[1, 2], [], [3]], "x")
    ones, pairs = np.ones(max(len(c) - 1, 0), np.int64), np.column_stack([widths, widths[::-1]])
    for call in (
        lambda: sort_rows(widths),
        lambda: shuffle_segments(order, cuts, 1),
        lambda: cut_by_budget(widths, order, number, number),
        lambda: blur_cuts(widths, order.astype(np.int32), cuts, number, 1),
        lambda: gather_batches(order, cuts, a),
        lambda: Widths(widths).split_steps(b.copy(), cuts, ones, ones + 1, number, 1, number),
        lambda: Widths(pairs).split_steps(b.copy(), cuts, ones, ones, 0, number, number),
        lambda: Lineup(Widths(pairs), order.copy()).tile(number, number, number, 1),
        lambda: Lineup(Widths(pairs), order.copy()).cut(number, number, True),
        lambda: Lineup(Widths(pairs), order.copy()).widest(cuts),
        lambda: Pools(Widths(widths), cuts, number, 1e18, 1).stir(order.copy(), number, 1),
        lambda: refill_packs(widths, a.copy(), cuts.copy(), number, 1),
        lambda: Packing(widths, b % 7, number).relaxed(10**5).least_slack(10**4).best_fit().deal(order, 1),
        lambda: trade_rows(widths, order, a.copy(), cuts, number, 1),
        lambda: mix(cuts, a, 1, b),
        lambda: cells_of(a, b, "x", None).flat(),
        lambda: merge_cells([cells], a, "x", None).flat(),
        lambda: cells.window(a, number).flat(),
        lambda: fill(cells, 1, 0, INT64, True, np.where(a == 2**31 - 1, -1, a)),
        lambda: mask_tokens(read_sequences([a], "x"), b > 0, np.zeros(3, np.uint8), 0, 0, (1, 0, 1), 1),
    ):
        with suppress(*REFUSALS):
            call()
    assert (widths.tolist(), order.tolist(), cuts.tolist()) == (
        a.astype("i4").tolist(),
        b.astype("i4").tolist(),
        c.tolist(),
    )


@quick
@given(st.integers(0, 2), st.integers(0, 4), st.sampled_from([0, 1, 3, 900]))
def test_a_list_that_changes_while_it_is_read_is_refused(victim, position, new_length):
    rows = [[1, 2, 3, 4, 5] for _ in range(3)]

    class Meddler(np.ndarray):
        def item(self):
            rows[victim][:] = range(new_length)
            return 7

    rows[1][position] = np.array(7).view(Meddler)
    if victim == 0:
        assert as_lists(read_sequences(rows, "x"))[0] == [1, 2, 3, 4, 5]
    else:
        with pytest.raises(ValueError, match=f"row {victim} of the batch: the list changed"):
            read_sequences(rows, "x")


def test_borrowed_memory_is_held_and_then_released():
    memory = bytearray(16)
    cells = read_sequences([np.frombuffer(memory, np.int64)], "x")
    with pytest.raises(BufferError):
        memory.clear()
    del cells
    memory.clear()
    assert not memory


def test_a_batch_too_large_to_allocate_names_the_long_row():
    cells = read_sequences([np.zeros(10**8 if i == 7 else 1, np.uint8) for i in range(200_000)], "input_ids")
    with pytest.raises(MemoryError, match="column 'input_ids', row 7 of the batch has 100,000,000 values"):
        fill_block([("input_ids", cells, cells.longest, 0, VALUES, False)])
    with pytest.raises(MemoryError, match="row 7 of the batch"):
        fill_apart([("input_ids", cells, cells.longest, 0, VALUES, False)], {}, np.asarray)


@quick
@given(
    st.lists(st.lists(st.sampled_from([1] * 9 + [0, 3]), max_size=9), max_size=4), st.sampled_from(["i1", "u1", "i8"])
)
def test_all_ones(rows, dtype):
    for given_rows in (rows, [np.array(row, dtype) for row in rows]):
        assert read_sequences(given_rows, "x").is_all_ones() == all(own == 1 for row in rows for own in row)
